"""LangChain's client, on both of OpenAI's routes."""

import pydantic
import pytest

from tests.support.engines import start
from tests.support.models.checkpoints import write_reciter
from tests.support.servers import serving

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% endfor %}"
    "{{ '<|answer|>' if 'Rain' in messages[-1].content"
    " else '<|call|>' if 'weather' in messages[0].content else '<|json|>' }}"
)
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
PIECES = ["<|call|>", CALL, "<|json|>", '{"city":"Lima"}', "<|answer|>", "It ", "rains."]


class Place(pydantic.BaseModel):
    city: str


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_a_tool_a_stream_and_a_structured_answer(tmp_path, responses):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    def weather(city: str) -> str:
        """Today's."""

    with start(write_reciter(tmp_path, PIECES, TEMPLATE)) as engine, serving(engine) as server:
        settings = {"base_url": f"{server.url}/v1", "api_key": "none", "max_retries": 0, "temperature": 0}
        model = ChatOpenAI(model="any", use_responses_api=responses, max_tokens=40, stream_usage=True, **settings)
        calling, messages = model.bind_tools([weather], parallel_tool_calls=False), [HumanMessage("Oslo?")]
        (call,) = (reply := calling.invoke(messages)).tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})
        first, *rest = calling.stream([*messages, reply, ToolMessage("Rain", tool_call_id=call["id"])])
        whole = sum(rest, first)
        assert whole.text == "It rains." and whole.usage_metadata["output_tokens"] == 3
        assert model.with_structured_output(Place).invoke("Where?") == Place(city="Lima")
