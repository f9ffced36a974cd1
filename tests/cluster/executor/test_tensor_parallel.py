"""Real Ray actors against transformers and against one rank."""

import asyncio
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import stats
from transformers import AutoTokenizer

from draftwood.kernels.sampling.noise import choice_seed, gumbel, position_key
from tests.support.drafters import Scripted
from tests.support.engines import accepted, assert_drains, start, start_on_threads, tokens_of, user, wait_until
from tests.support.models.checkpoints import SMOL, local_folder, oracle, oracle_greedy, random_prompts, write_model
from tests.support.peer_to_peer import without_peer_to_peer
from tests.support.targets import faulty

pytestmark = pytest.mark.usefixtures("ray_cluster")

PROMPTS = random_prompts([1, 16, 17, 70])


def knowing(model, prompts, count, **script):
    answers = [oracle_greedy(model, prompt, count) for prompt in prompts]
    return answers, Scripted(texts=[p + answer for p, answer in zip(prompts, answers, strict=True)], **script)


@pytest.mark.parametrize(("family", "tp_size"), [("qwen3", 3), ("qwen3_5_moe", 8), ("kimi", 2)])
def test_greedy_tokens_equal_transformers(families, family, tp_size):
    expected, drafter = knowing(families[family], PROMPTS, 24, manner="random")
    backend = "reference" if (family, tp_size) == ("qwen3", 3) else "auto"  # Which reduces through Gloo.
    with start(
        families[family], tp_size=tp_size, drafter=drafter, chunked_prefill_size=32, kernel_backend=backend
    ) as engine:
        drafted = engine.generate(PROMPTS, max_tokens=24, temperature=0)
        engine.set_speculation(enabled=False)
        plain = engine.generate(PROMPTS, max_tokens=24, temperature=0)
        processes = engine.stats()["processes"]
    assert tokens_of(drafted) == tokens_of(plain) == expected
    assert accepted(drafted) > 0
    assert [(p["role"], p["rank"]) for p in processes[1:]] == [
        *(("verifier", r) for r in range(tp_size)),
        ("drafter", None),
    ]
    assert len({process["pid"] for process in processes}) == tp_size + 2


@pytest.mark.parametrize("tp_size", [1, 3])
def test_smollm2_equals_transformers(tp_size):
    chats = [user("Name three rivers."), user("Repeat this twice: the quick brown fox jumps.")]
    tokenizer = AutoTokenizer.from_pretrained(local_folder(SMOL))
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    with start(SMOL, executor="ray", tp_size=tp_size, speculative_algorithm="NGRAM") as engine:
        results = engine.chat(chats, max_tokens=32, temperature=0)
        shards = [process["weight_bytes"] for process in engine.stats()["processes"] if process["role"] == "verifier"]
    assert tokens_of(results) == [oracle_greedy(SMOL, prompt, 32) for prompt in prompts]
    assert [result.text for result in results] == tokenizer.batch_decode(tokens_of(results), skip_special_tokens=True)
    assert accepted(results) > 0
    assert sum(shards) <= 4 * oracle(SMOL).num_parameters()


class TestTwoRanksWithADraftModel:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tiny, tiny_draft):
        with start(tiny, tp_size=2, speculative_draft_model_path=tiny_draft, max_running_requests=4) as engine:
            yield engine

    @pytest.mark.parametrize(
        "fields",
        [
            {"temperature": 0.8},
            {"temperature": 1.2, "top_p": 0.8, "top_k": 30, "min_p": 0.02},
            {"temperature": 0, "frequency_penalty": 1, "repetition_penalty": 1.3, "logit_bias": {3: 4, 250: 4}},
        ],
        ids=str,
    )
    def test_sampling_equals_one_ranks(self, engine, tiny, fields):
        fields = fields | {"max_tokens": 40, "seed": 5, "logprobs": True, "top_logprobs": 2}
        with start(tiny) as plain:
            expected = plain.generate(PROMPTS, **fields)
        results = engine.generate(PROMPTS, **fields)
        assert tokens_of(results) == tokens_of(expected)
        assert accepted(results) > 0
        for found, wanted in zip(results[0].logprobs, expected[0].logprobs, strict=True):
            assert found.logprob == pytest.approx(wanted.logprob, abs=1e-4)
            assert [other.token_id for other in found.top] == [other.token_id for other in wanted.top]

    def test_cancelling_half_leaves_the_ranks_in_step(self, engine, tiny):
        """Requests are cancelled while queued, while in prefill and while decoding."""
        prompts, rng = random_prompts(range(60, 220, 5), seed=1), random.Random(0)
        with start(tiny) as plain:
            expected = plain.generate(prompts[::2], max_tokens=30, temperature=0)

        async def abandon(prompt, deltas):
            async for _ in engine.astream(prompt, temperature=0):
                if (deltas := deltas - 1) == 0:
                    break

        async def run():
            survivors, doomed = [], []
            for index, prompt in enumerate(prompts):
                if index % 2 == 0:
                    survivors.append(asyncio.create_task(engine.agenerate(prompt, max_tokens=30, temperature=0)))
                elif index % 4 == 1:
                    doomed.append(asyncio.create_task(abandon(prompt, rng.randint(1, 4))))
                else:
                    request = engine.agenerate(prompt, temperature=0)
                    doomed.append(asyncio.create_task(asyncio.wait_for(request, rng.uniform(0.001, 0.3))))
            await asyncio.gather(*doomed, return_exceptions=True)
            return await asyncio.gather(*survivors)

        results = asyncio.run(run())
        assert tokens_of(results) == tokens_of(expected)
        assert accepted(results) > 0
        assert_drains(engine)


def test_ranks_share_one_decision_when_one_sees_other_logits(tiny):
    bias = dict.fromkeys(range(128), -100)  # So that every token comes from rank 1's shard.
    (prompt,) = random_prompts([20])
    with (
        start(tiny) as plain,
        start_on_threads(tiny, 2, speculative_draft_model_path=tiny, edit=faulty(dissents=True)) as engine,
    ):
        expected = plain.generate(prompt, max_tokens=40, temperature=0, logit_bias=bias).token_ids
        result = engine.generate(prompt, max_tokens=40, temperature=0, logit_bias=bias)
        swap = next(n for n in range(40) if result.token_ids[n] != expected[n])
        # Had the ranks kept different paths, their caches would no longer describe one text.
        rest = plain.generate(
            prompt + result.token_ids[: swap + 1], max_tokens=39 - swap, temperature=0, logit_bias=bias
        )
        assert result.token_ids[swap + 1 :] == rest.token_ids
        assert result.speculation.accepted > 0
        assert_drains(engine)


def test_top_p_is_exact_on_a_flat_distribution_of_50000_tokens(tmp_path):
    model = write_model(tmp_path, vocab_size=50_000, num_hidden_layers=1)
    for file in tmp_path.glob("*.safetensors"):
        save_file({key: tensor * ("lm_head" not in key) for key, tensor in load_file(file).items()}, file)
    with start_on_threads(model, 2) as engine:
        tokens = engine.generate([1], n=4, max_tokens=250, temperature=1, top_p=0.75, seed=0)
    # Equal logits rank by id, so the nucleus is the first 37,500 tokens, and it spans both shards.
    for choice in tokens.choices:
        keys = torch.tensor([position_key(choice_seed(0, choice.index), position) for position in range(1, 251)])
        assert choice.token_ids == gumbel(keys, torch.arange(37_500)).argmax(dim=1).tolist()
    drawn = [token for choice in tokens.choices for token in choice.token_ids]
    assert stats.kstest(drawn, "uniform", args=(0, 37_500)).pvalue > 1e-3


@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_drafter_receives_the_hidden_states_of_exactly_the_accepted_tokens(tiny, tmp_path, tp_size):
    record = tmp_path / "spans.pt"
    expected, drafter = knowing(tiny, PROMPTS, 20, manner="random", taps=(2, 0, 1), record=str(record))
    total = sum(len(prompt) + 19 for prompt in PROMPTS)
    with start(tiny, tp_size=tp_size, drafter=drafter, chunked_prefill_size=32) as engine:
        results = engine.generate(PROMPTS, max_tokens=20, temperature=0)
        wait_until(lambda: record.exists() and sum(len(hidden) for *_, hidden in torch.load(record)) >= total)
    assert tokens_of(results) == expected
    assert accepted(results) > 0
    for text, prompt in zip(drafter.texts, PROMPTS, strict=True):
        spans = [
            span for span in torch.load(record) if span[0][: len(prompt)] == prompt and span[0] == text[: len(span[0])]
        ]
        assert [first for _, first, _ in spans[1:]] == [first + len(hidden) for _, first, hidden in spans[:-1]]
        states = oracle(tiny)(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        wanted = torch.stack([states[tap][0] for tap in (2, 0, 1)], dim=1)
        torch.testing.assert_close(torch.cat([hidden for *_, hidden in spans]), wanted, atol=1e-4, rtol=1e-4)


def test_actors_whose_probe_is_garbled_give_way_to_new_ones_with_a_safer_setting(tiny, caplog):
    with start(tiny, tp_size=2, edit=without_peer_to_peer) as engine:
        assert engine.generate(PROMPTS[1], max_tokens=8, temperature=0).token_ids == oracle_greedy(tiny, PROMPTS[1], 8)
    assert "all-reduce gave wrong values. The workers are started again with NCCL_P2P_DISABLE=1" in caplog.text
