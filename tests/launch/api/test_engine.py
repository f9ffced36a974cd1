import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import draftwood
from draftwood import ConfigError, EngineError, RequestError
from tests.support.engines import assert_drains, start, user
from tests.support.models.checkpoints import write_model

FIELDS = {"max_tokens": 25, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """Its context is so long that a request without a limit ends only by being aborted."""
    return write_model(tmp_path_factory.mktemp("roomy"), tokenizer=True, max_position_embeddings=10**5)


@pytest.fixture(scope="module")
def engine(roomy):
    with start(roomy, speculative_draft_model_path=roomy, max_running_requests=4, max_total_tokens=10**5) as engine:
        yield engine


def test_every_way_of_asking_gives_one_answer(engine):
    expected = engine.chat(user("Hi"), **FIELDS)
    text = "<s>user: Hi</s><s>assistant: "

    async def ask():
        deltas = [delta async for delta in engine.astream(user("Hi"), **FIELDS)]
        return [await engine.achat(user("Hi"), **FIELDS), *await engine.agenerate([text], **FIELDS), deltas[-1].result]

    results = [engine.generate(text, **FIELDS), *engine.chat([user("Hi")] * 2, **FIELDS), *asyncio.run(ask())]
    assert [(result.text, result.token_ids) for result in results] == [(expected.text, expected.token_ids)] * 6
    assert (
        engine.chat(user("Hi"), chat_template_kwargs={"speaker": "owl"}, **FIELDS).prompt_tokens
        < expected.prompt_tokens
    )


def test_the_deltas_of_each_choice_join_to_it(engine):
    deltas = list(engine.stream("Once", n=3, logprobs=True, **FIELDS))
    assert [delta.result is not None for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    for choice in deltas[-1].result.choices:
        mine = [delta for delta in deltas if delta.index == choice.index]
        assert "".join(delta.text for delta in mine) == choice.text
        assert [token for delta in mine for token in delta.token_ids] == choice.token_ids
        assert [entry for delta in mine for entry in delta.logprobs] == choice.logprobs
        assert [delta.finish_reason for delta in mine] == [None] * (len(mine) - 1) + ["length"]
        assert sum(source == "model" for delta in mine for _, source in delta.pieces) == choice.speculation.accepted > 0


def test_one_token_takes_no_step(engine):
    assert engine.generate("a", max_tokens=1).speculation.accept_length is None


def test_leaving_a_stream_or_cancelling_aborts_the_request(engine):
    for _ in engine.stream("Once", ignore_eos=True):
        assert engine.stats()["running"] == 1
        break
    assert_drains(engine)
    for seconds in (0.0001, 0.1):
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(engine.agenerate(["a"] * 9, ignore_eos=True), seconds))
        assert_drains(engine)


def test_random_arrivals_and_aborts_from_many_threads_leak_no_page(roomy):
    def client(seed):
        rng = random.Random(seed)
        stream = engine.stream("shared preamble " * rng.randint(1, 5), max_tokens=95, seed=0, ignore_eos=True)
        patience = rng.choice([1, 3, 99])
        return [delta for _, delta in zip(range(patience), stream, strict=False)][-1].result

    with (
        start(roomy, speculative_draft_model_path=roomy, max_total_tokens=256) as engine,
        ThreadPoolExecutor(12) as pool,
    ):
        finished = [result for result in pool.map(client, range(90)) if result]
        assert engine.stats()["preemptions"] > 0
        assert_drains(engine)
    assert 10 < len(finished) < 80
    assert sum(result.speculation.accepted for result in finished) > 0
    assert len({(result.prompt_tokens, result.text) for result in finished}) == 5


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ("", {}, "empty"),
        ([[]], {}, "empty"),
        (None, {}, "list of token ids"),
        ([1, -1], {}, "prompt must be text or a list of token ids"),
        ([1, 258], {}, "258 in the prompt"),
        (["fine", [258]], {}, "258 in the prompt"),
        (user("Hi"), {}, "send messages to `chat`"),
        ("a", {"logit_bias": {999: 1}}, "999 in logit_bias"),
        ("a", {"stop_token_ids": [999]}, "999 in stop_token_ids"),
        ("a", {"min_tokens": 10**6}, "no room for min_tokens"),
        ("a", {"temprature": 1}, "Unsupported field temprature"),
    ],
)
def test_a_bad_request_is_refused_and_nothing_of_it_runs(engine, prompt, fields, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(prompt, ignore_eos=True, **fields)
    assert_drains(engine)


def test_bad_switches_are_refused(engine):
    for change in {"enabled": "no"}, {"disable_batch_threshold": -1}:
        with pytest.raises(ConfigError):
            engine.set_speculation(**change)


def test_more_than_the_queue_could_ever_hold_is_refused(tiny):
    with start(tiny, max_running_requests=2, max_queued_requests=1) as engine:
        with pytest.raises(RequestError, match="takes 3 at once"):
            engine.generate([1], n=4, max_tokens=2)
        assert len(engine.generate([1], n=3, max_tokens=2).choices) == 3


def test_shutdown_fails_what_runs_and_leaves_no_thread(roomy):
    before = set(threading.enumerate())
    engine = start(roomy, speculative_algorithm="NGRAM", max_total_tokens=10**5)
    stream = engine.stream("Once", ignore_eos=True)
    next(stream)
    engine.shutdown()
    engine.shutdown()
    for call in (lambda: list(stream)), (lambda: engine.generate("a")), engine.stats:
        with pytest.raises(EngineError, match="shut down"):
            call()
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_an_engine_of_another_version_is_refused_with_both(tiny):
    with mock.patch("draftwood.cluster.controller.__version__", "9.9"), pytest.raises(EngineError) as error:
        start(tiny)
    assert "9.9" in str(error.value) and draftwood.__version__ in str(error.value)


def test_a_frame_that_cannot_be_read_fails_its_callers(tiny):
    with start(tiny) as engine:
        engine._dispatcher._channel.receive = mock.Mock(side_effect=ValueError)
        with pytest.raises(EngineError, match="cannot read the messages of the engine"):
            list(engine.stream([1], max_tokens=200))
