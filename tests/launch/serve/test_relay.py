"""What real clients make of a replica that is lost, behind a proxy that ends as Serve's does: without a word."""

import threading

import anthropic
import openai
import pytest
import uvicorn

from draftwood.launch.serve.address import listen
from draftwood.launch.serve.relay import Relay
from tests.support.engines import user
from tests.support.servers import Server, is_retried

ASK = {"model": "any", "messages": user("Hi"), "max_tokens": 5}


@pytest.fixture(scope="module")
def server():
    async def proxy(scope, receive, send):
        if (body := server.body) is not None:
            await send(
                {"type": "http.response.start", "status": 200, "headers": [[b"content-type", b"text/event-stream"]]}
            )
            await send({"type": "http.response.body", "body": body, "more_body": True})

    async def app(scope, receive, send):
        scope["headers"].append((b"x-request-id", b"mine"))
        await Relay(scope, (await receive())["body"], receive, send, lambda *_: None).run(proxy)

    with listen("127.0.0.1", 0) as listener:
        server, runner = (
            Server(listener.getsockname()[1]),
            uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None)),
        )
        server.claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        (thread := threading.Thread(target=runner.run, args=([listener],))).start()
        yield server
        runner.should_exit = True
        thread.join()


@pytest.mark.parametrize("body", [None, b": begun\n\n", b'data: {"cut'], ids=["before", "between events", "within one"])
def test_openais_client_gets_an_error_to_retry(server, body):
    server.body = body
    with pytest.raises(openai.APIError) as error:
        list(server.client.chat.completions.create(**ASK, stream=True))
    assert is_retried(error.value)
    assert body is not None or error.value.request_id == "mine"


def test_a_stream_of_responses_gets_the_next_number(server):
    server.body = b'data: {"type": "response.in_progress", "sequence_number": 0}\n\n'
    with pytest.raises(openai.APIError, match="try again") as error:
        list(server.client.responses.create(model="any", input="Hi", stream=True))
    assert is_retried(error.value) and '"code":"server_error"' in (text := server.send("/v1/responses", {})[1])
    assert "event: error\n" in text and '"sequence_number":1' in text


@pytest.mark.parametrize("body", [None, b": begun\n\n"])
def test_anthropics_client_hears_that_the_server_is_overloaded(server, body):
    server.body = body
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(server.claude.messages.create(**ASK, stream=True))
