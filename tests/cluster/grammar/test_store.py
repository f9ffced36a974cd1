"""Compiling: shared, cached, isolated, and ended when nobody waits."""

import asyncio
import json
import socket

import psutil
import pytest

from draftwood import QueueFullError, RequestError
from draftwood.cluster.grammar import store
from draftwood.text.grammar import state
from tests.support.engines import assert_drains, start, wait_until

ENDLESS = "(a|b)*a(a|b){40}"  # Its table has 2 ** 40 states.
STREAM = {"max_tokens": 600, "ignore_eos": True, "seed": 0}


def compiler():
    return next((p for p in psutil.Process().children() if "draftwood.text.grammar.compiler" in p.cmdline()), None)


def compiling():
    return process.children() if (process := compiler()) else []


class TestAuto:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, thinker):
        with start(thinker, speculative_algorithm="NGRAM") as engine:
            assert compiler() is None
            yield engine
            assert_drains(engine)
        assert compiler() is None

    def test_identical_constraints_compile_once_and_the_cache_is_bounded(self, engine, monkeypatch):
        monkeypatch.setattr(store, "CACHE_ENTRIES", 2)

        async def ask(*patterns):
            await asyncio.gather(*(engine.agenerate("a", regex=pattern, n=2) for pattern in patterns))
            return engine.stats()["grammars"]

        assert asyncio.run(ask(*["a", "b"] * 5)) == {"compiling": 0, "compiles": 2, "cached": 2}
        assert asyncio.run(ask("a"))["compiles"] == 2
        assert asyncio.run(ask("c")) == {"compiling": 0, "compiles": 3, "cached": 2}
        assert asyncio.run(ask("a"))["compiles"] == 3
        assert asyncio.run(ask("b"))["compiles"] == 4

    def test_a_bad_constraint_is_refused_and_no_other_request_notices(self, engine):
        expected = engine.generate("a", **STREAM).token_ids
        stream = engine.stream("a", **STREAM)
        next(stream)
        nested = {"type": "null"}
        for _ in range(14):
            nested = {"oneOf": [nested, {"type": "integer"}]}
        with socket.create_server(("127.0.0.1", 0)) as server:
            server.setblocking(False)
            for schema, cause in [
                ({"type": "string", "pattern": "(ab"}, "pattern at # is malformed"),
                ({"$ref": "#/$defs/absent"}, "names nothing"),
                ({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"}, "never fetched"),
                ({"type": "array", "unevaluatedItems": False, "contains": {}}, "at #"),
                ({"enum": [1], "anyOf": [{"$ref": "#"}]}, "leads only back to itself"),
                (nested, "oneOf at #"),
            ]:
                with pytest.raises(RequestError, match=cause):
                    engine.generate(["a", "b"], json_schema=schema, n=2)
            with pytest.raises(BlockingIOError):
                server.accept()
        assert list(stream)[-1].result.token_ids == expected

    def test_what_one_backend_lacks_goes_to_the_other(self, engine):
        schema = {"type": "array", "items": {"type": "integer", "multipleOf": 4, "minimum": 5, "maximum": 999}}
        result = engine.generate("Write 10.", json_schema=schema | {"minItems": 3, "maxItems": 3}, seed=0)
        assert all(number % 4 == 0 and number > 5 for number in json.loads(result.text))

    def test_a_dead_compiler_is_replaced(self, engine):
        engine.generate("a", regex="first")
        process = compiler()
        process.kill()
        wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE)
        assert engine.generate("a", regex="second").text == "second"

    def test_a_grammar_whose_masks_are_too_slow_fails_its_request(self, engine, monkeypatch):
        monkeypatch.setattr(state, "MAX_MASK_SECONDS", -1)
        with pytest.raises(RequestError, match="for one token"):
            engine.generate("a", regex="second")

    @pytest.mark.parametrize("call", ["_Grammar.start", "_Matcher.mask", "_Matcher.after", "_Matcher.forced"])
    def test_a_fault_in_a_backend_fails_that_request_alone(self, engine, monkeypatch, call):
        other = engine.stream("a", **STREAM)
        next(other)
        monkeypatch.setattr(f"draftwood.text.grammar.backends.xgrammar.{call}", lambda *_: 1 / 0)
        with pytest.raises(RequestError, match="backend failed with ZeroDivisionError"):
            engine.generate("a", regex="second", n=2)
        assert list(other)[-1].result.completion_tokens == STREAM["max_tokens"]


def test_a_slow_compile_holds_up_nobody_and_ends_with_its_last_request(thinker, monkeypatch):
    monkeypatch.setattr(store, "MAX_COMPILES", 1)

    async def scenario(engine):
        waiting = [asyncio.create_task(engine.agenerate("a", regex=ENDLESS)) for _ in range(2)]
        await asyncio.to_thread(wait_until, compiling)
        (process,) = compiling()
        assert (await engine.agenerate("a", regex="quick")).text == "quick"
        assert engine.stats()["queued"] == 2
        with pytest.raises(QueueFullError):
            await engine.agenerate("a", n=2)
        waiting[0].cancel()
        await asyncio.to_thread(wait_until, lambda: engine.stats()["queued"] == 1)
        assert process.is_running()
        waiting[1].cancel()
        await asyncio.to_thread(wait_until, lambda: not process.is_running(), 5)

    with start(thinker, grammar_backend="outlines", max_running_requests=1, max_queued_requests=2) as engine:
        asyncio.run(scenario(engine))
        assert_drains(engine)


def test_a_compile_is_refused_and_ended_at_its_deadline(thinker):
    with start(thinker, grammar_backend="outlines", grammar_timeout=1) as engine:
        with pytest.raises(RequestError, match="within --grammar-timeout, 1 s"):
            engine.generate("a", regex=ENDLESS)
        wait_until(lambda: not compiling(), 5)
        with pytest.raises(RequestError, match="outlines does not take EBNF"):
            engine.generate("a", ebnf='root ::= "a"')


def test_a_model_without_a_tokenizer_takes_no_constraint(tiny):
    with start(tiny) as engine, pytest.raises(RequestError, match="no tokenizer"):
        engine.generate([1], regex="a")
