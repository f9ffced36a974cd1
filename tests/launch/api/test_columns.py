"""Lists and columns of prompts, as Ray Data gives them."""

import asyncio
import contextlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from draftwood import QueueFullError, RequestError
from tests.support.engines import assert_drains, start, tokens_of, user, wait_until

FIELDS = {"max_tokens": 4, "seed": 1}
COLUMNS = {
    "NumPy": lambda rows: pa.array(rows).to_numpy(zero_copy_only=False),
    "Arrow": lambda rows: pa.chunked_array([pa.array(rows).slice(0, 1), pa.array(rows).slice(1)]),
    "pandas": lambda rows: pa.array(rows).to_pandas(),
}


@pytest.fixture(scope="module")
def engine(tiny_chat):
    with start(tiny_chat, max_running_requests=2, max_queued_requests=2) as engine:
        yield engine


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_gives_what_its_list_gives(engine, kind):
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    used_tool = [*user("When?"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Now."}]
    for ask, rows in (
        (engine.generate, ["a", "bc"]),
        (engine.generate, [[1], [2, 3]]),
        (engine.chat, [user("Hi"), used_tool]),
    ):
        assert tokens_of(ask(COLUMNS[kind](rows), **FIELDS)) == tokens_of(ask(rows, **FIELDS))


def test_an_array_of_ids_is_one_prompt_a_matrix_is_several_and_nothing_gives_nothing(engine):
    expected = engine.generate([1, 2], **FIELDS).token_ids
    assert engine.generate(np.array([1, 2]), **FIELDS).token_ids == expected
    assert tokens_of(engine.generate(np.array([[1, 2]] * 2), **FIELDS)) == [expected] * 2
    assert engine.generate([]) == engine.chat(np.array([])) == asyncio.run(engine.achat(pa.array([]))) == []


@pytest.mark.parametrize(
    "form",
    [list, pd.DataFrame, lambda rows: dict(pd.DataFrame(rows)), pa.array, lambda rows: pa.table(pd.DataFrame(rows))],
)
def test_each_prompt_has_its_own_fields_and_a_gap_takes_the_calls(engine, form):
    rows = [{"seed": 5, "max_tokens": 2, "regex": "x+"}, {"seed": 6}, {"max_tokens": 7}]
    expected = [engine.generate("a", **FIELDS | row) for row in rows]
    assert tokens_of(engine.generate(["a"] * 3, per_prompt=form(rows), **FIELDS)) == tokens_of(expected)


def test_lists_longer_than_the_queue_wait_and_leave_room_for_others(engine):
    async def ask():
        lists = asyncio.gather(*(engine.agenerate([*map(str, range(60))], **FIELDS) for _ in range(2)))
        while not (await asyncio.to_thread(engine.stats))["queued"]:
            pass
        alone = await engine.agenerate("7", **FIELDS)
        assert not lists.done()
        return alone, *await lists

    alone, first, second = asyncio.run(ask())
    assert len(first) == 60 and tokens_of(first) == tokens_of(second) and first[7].token_ids == alone.token_ids


@pytest.mark.parametrize(
    ("fourth", "own", "field"),
    [(None, {}, "prompt"), ("x" * 9000, {}, "prompt"), ("a", {"top_p": 7}, "top_p"), ("a", {"regex": "(a"}, "regex")],
    ids=["missing", "too long", "its field", "its constraint"],
)
def test_the_prompt_at_fault_is_named_and_the_others_end(engine, fourth, own, field):
    with pytest.raises(RequestError, match="at index 3") as error:
        engine.generate(["a"] * 3 + [fourth] + ["a"] * 20, per_prompt=[{}] * 3 + [own] + [{}] * 20, **FIELDS)
    assert (error.value.index, error.value.field) == (3, field)
    assert_drains(engine)


@pytest.mark.parametrize("per_prompt", [[{}], {"seed": [1]}, {"seed": 1}, [1, 2], "ab"])
def test_fields_that_do_not_fit_the_prompts_are_refused(engine, per_prompt):
    with pytest.raises(RequestError, match="per_prompt"):
        engine.generate(["a", "b"], per_prompt=per_prompt)


def test_a_list_gets_its_turn_in_a_queue_that_others_keep_over_half_full(tiny_chat):
    async def ask():
        async def keep_asking():
            while not listed.done():
                with contextlib.suppress(QueueFullError):
                    await engine.agenerate("a", max_tokens=30, ignore_eos=True)

        listed = asyncio.Future()
        others = asyncio.gather(*(keep_asking() for _ in range(9)))
        await asyncio.to_thread(wait_until, lambda: engine.stats()["queued"] > 5)
        listed = asyncio.ensure_future(engine.agenerate(["a", "b"], **FIELDS))
        await asyncio.wait_for(others, 60)
        return listed.result()

    with start(tiny_chat, max_running_requests=1, max_queued_requests=8) as engine:
        assert len(asyncio.run(ask())) == 2
