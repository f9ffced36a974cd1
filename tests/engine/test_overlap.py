"""Two plans in flight, on a device that runs behind the host."""

import asyncio
import contextlib
import json
import random
from collections import Counter
from unittest import mock

import pytest

from draftwood.cluster.scheduling.scheduler import Scheduler
from draftwood.models.base import Architecture
from draftwood.workers.target.runner import StepRunner
from tests.support.asynchronous import Timeline
from tests.support.drafters import Scripted
from tests.support.engines import accepted, assert_drains, processes_of, random_budgets, start, start_on_threads
from tests.support.models.checkpoints import oracle_greedy, random_prompts
from tests.support.scheduling import assert_nothing_is_shared

LETTERS = dict.fromkeys(range(64, 70), 20)  # So few that a random drafter is often right, and a stop soon comes.
EXTRAS = [
    {},
    {"stop": ["ABC", "DD"]},
    {"stop_token_ids": [69], "min_tokens": 5},
    {"repetition_penalty": 1.2, "presence_penalty": 1, "top_k": 4},
    {"regex": "([A-D]{3}, ){5}", "logprobs": True},
]


@contextlib.contextmanager
def asynchronous(pass_seconds):
    """Gives counts of the passes, and of those that were launched before the previous one was read.

    Each rank's device is slower than the one before.
    """
    counts, unread, build, forward, read = Counter(), Counter(), Architecture.build, StepRunner.forward, StepRunner.read

    def slowed(architecture, loader):
        model, device = build(architecture, loader), Timeline(loader.kernels)
        run = model.forward
        model.forward = lambda *arguments: (run(*arguments), device.occupy(pass_seconds * (1 + loader.group.rank)))[0]
        return model

    def launching(runner, *arguments):
        counts.update(passes=1, ahead=unread[runner])
        unread[runner] += 1
        return forward(runner, *arguments)

    def reading(runner, step):
        unread[runner] -= 1
        return read(runner, step)

    with (
        mock.patch.object(Architecture, "build", slowed),
        mock.patch.multiple(StepRunner, forward=launching, read=reading),
    ):
        yield counts


def kill(engine, who):
    workers = engine._head._controller._worker_group
    if connection := workers.drafter if who == "drafter" else next(iter(workers.ranks), None):
        engine._head._loop.call_soon_threadsafe(connection.end, "was killed.")


@pytest.mark.parametrize(
    ("family", "algorithm", "seed"), [("qwen3_5_moe", "MTP", 0), ("kimi", "DDTREE", 1), ("kimi", "NGRAM", 2)]
)
@pytest.mark.slow
def test_under_arrivals_stops_aborts_preemptions_and_kills_each_answer_is_that_of_a_request_alone(
    releases, random_drafters, family, algorithm, seed
):
    rng, openings, plan = random.Random(seed), random_prompts([20, 27, 35]), Scheduler.plan
    prompts = [rng.choice(openings)[: rng.randint(1, 35)] + [70] * rng.choice([0, 9]) for _ in range(30)]
    common = {"temperature": 1.5, "logit_bias": LETTERS}
    fields = [common | {"seed": n, "max_tokens": rng.randint(25, 60)} | rng.choice(EXTRAS) for n in range(len(prompts))]
    with start(releases[family], disable_radix_cache=True, grammar_backend="llguidance") as alone:
        expected = [alone.generate(prompt, **own) for prompt, own in zip(prompts, fields, strict=True)]
        # Later turns, which hit the pages and snapshots that an answer has left, up to its very end.
        prompts += [prompt + result.token_ids + [64] * 9 for prompt, result in zip(prompts, expected, strict=True)]
        fields += [common | {"seed": 0, "max_tokens": 8}] * len(fields)
        expected += [alone.generate(prompt, **fields[-1]) for prompt in prompts[len(expected) :]]

    async def converse(engine, number, delay, disturbance):
        await asyncio.sleep(delay)
        for turn in number, number + 30:
            deltas = []
            async with contextlib.aclosing(engine.astream(prompts[turn], **fields[turn])) as stream:
                async for delta in stream:
                    deltas.append(delta)
                    if len(deltas) == 2 and turn == number and disturbance == "abort":
                        break
                    if len(deltas) == 2 and turn == number and disturbance:
                        kill(engine, disturbance)
            tokens = [token for delta in deltas for token in delta.token_ids]
            assert tokens == expected[turn].token_ids[: len(tokens)]
            if result := deltas[-1].result:
                assert (tokens, result.text) == (expected[turn].token_ids, expected[turn].text)
                results.append(result)

    async def serve(engine):
        disturbances = rng.sample(["abort"] * 5 + ["drafter"] * 2 + ["rank"] * 2 + [None] * 21, 30)
        for wave in range(0, 30, 10):
            await asyncio.gather(
                *(converse(engine, n, rng.random() / 5, disturbances[n]) for n in range(wave, wave + 10))
            )
            while engine.stats()["drafting"] == "drafter restarting":
                await asyncio.sleep(0.01)

    def checked(scheduler):
        step = plan(scheduler)
        assert_nothing_is_shared(scheduler)
        return step

    settings = {"speculative_algorithm": algorithm, "speculative_draft_model_path": random_drafters.get(algorithm)}
    settings |= {"speculative_fixed_budget": False, "grammar_backend": "llguidance", "max_restarts": 50}
    settings |= {"max_total_tokens": 144, "max_running_requests": 6, "chunked_prefill_size": 24}
    results = []
    with (
        asynchronous(0.005) as counts,
        random_budgets(),
        mock.patch.object(Scheduler, "plan", checked),
        start(releases[family], **settings) as engine,
    ):
        asyncio.run(serve(engine))
        assert_drains(engine)
        stats = engine.stats()
    assert len(results) >= 55 and accepted(results) > 10 and counts["ahead"] > 10
    assert stats["preemptions"] and any(result.cached_tokens for result in results)
    assert processes_of(stats)[0]["restarts"] and processes_of(stats)["drafter"]["restarts"]


def test_plain_steps_are_launched_ahead_and_all_ranks_drop_the_same_rows(tiny):
    prompts = random_prompts([5, 18, 31])
    answers = [oracle_greedy(tiny, prompt, 30) for prompt in prompts]
    ends = [answers[0][9], answers[1][19]]
    with asynchronous(0.02) as counts, start_on_threads(tiny, 2) as engine:
        results = engine.generate(prompts, max_tokens=30, temperature=0, stop_token_ids=ends)
        engine.generate(prompts[2], max_tokens=30, temperature=0, stop_token_ids=[answers[2][3]])
        engine.flush_cache()  # While that one still has a row in flight.
        assert engine.generate(prompts[2], max_tokens=1).cached_tokens == 0
    cuts = [next((at + 1 for at, token in enumerate(answer) if token in ends), 30) for answer in answers]
    assert [result.token_ids for result in results] == [answer[:cut] for answer, cut in zip(answers, cuts, strict=True)]
    assert counts["ahead"] > 10


def test_a_slot_is_reused_while_another_rank_has_not_read_its_last_step(tiny):
    prompts = random_prompts([20, 3, 9])
    with asynchronous(0.02), start_on_threads(tiny, 2, max_running_requests=1) as engine:
        results = engine.generate(prompts, max_tokens=4, temperature=0)
    assert [result.token_ids for result in results] == [oracle_greedy(tiny, prompt, 4) for prompt in prompts]


@pytest.mark.parametrize("drafts", [False, True])
def test_the_trace_shows_the_controllers_work_under_the_passes(tiny, tmp_path, drafts):
    (prompt,), path = random_prompts([9]), tmp_path / "trace.json"
    drafter = Scripted(texts=[prompt + oracle_greedy(tiny, prompt, 60)], depth=2) if drafts else None
    with asynchronous(0.05), start(tiny, drafter=drafter, trace_file=path) as engine:
        result = engine.generate(prompt, max_tokens=60 if drafts else 20, temperature=0)
    events = json.loads(path.read_text())
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}

    def spans(track, name):
        return [(e["ts"], e["ts"] + e["dur"]) for e in events if (tracks[e["tid"]], e["name"]) == (track, name)]

    passes = spans("rank 0's device", "pass")
    assert len(passes) == 1 + result.speculation.steps and drafts == (result.speculation.accepted > 0)
    for name in "commit", "plan", "report":
        work = spans("controller", name)
        hidden = [any(first <= start and end <= last for first, last in passes) for start, end in work]
        assert sum(hidden) > len(work) / 2
    assert not drafts or len(spans("drafter", "draft")) >= result.speculation.steps - 1
