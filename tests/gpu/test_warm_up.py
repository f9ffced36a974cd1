"""A warm-up of full length on the simulated GPU. Triton's launches are noted and not run, which is far quicker."""

import contextlib
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from draftwood.drafters.model_drafter import ModelDrafter
from draftwood.kernels.cuda import launching
from draftwood.kernels.guard import Guard
from draftwood.workers.draft.loop import DrafterLoop
from draftwood.workers.target.runner import StepRunner
from tests.support.engines import accepted, split_among_one, start
from tests.support.models.checkpoints import random_prompts, write_model
from tests.support.models.oracles import write_random_drafter
from tests.support.models.releases import write_release
from tests.support.simulated_gpu import WAITS, binary_of, simulated_gpu

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the soak checks it on a real GPU")

EXTRAS = [
    {},
    {"presence_penalty": 1, "min_tokens": 1},
    {"top_p": 0.8},
    {"top_k": 5},
    {"temperature": 0},
    {"logprobs": True},
    {"prompt_logprobs": 3},
    {"prompt_logprobs": 0, "max_tokens": 0},
    {"regex": "[!-~]+"},
]


@pytest.fixture
def binaries(monkeypatch):
    found = set()

    def note(kernel, _, arguments, constants):
        found.add(binary_of(kernel, arguments, constants))
        if kernel.__name__ == "_merge_blocks":  # The target always draws token 0, and so should the drafter.
            arguments[0][:, 1:], arguments[1][:] = -50, torch.arange(arguments[1].shape[1])

    monkeypatch.setattr("tests.support.simulated_gpu.RUNS_KERNELS", False)
    monkeypatch.setattr(launching, "_run", note)
    monkeypatch.setattr(Guard, "_check", lambda *_: None)
    monkeypatch.setattr("draftwood.kernels.cuda.autotune.error_of", lambda *_: 0)
    with simulated_gpu():
        yield found


@pytest.fixture
def allowed_waits(monkeypatch):
    """By thread: one for a rank's step, one for a draft model's proposal, and one to time its reading of a prompt."""
    counts = Counter()

    def count(owner, name, counts_if=lambda *_, **__: True):
        def counted(*arguments, method=getattr(owner, name), **keywords):  # noqa: B008
            counts[threading.get_ident()] += counts_if(*arguments, **keywords)
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    count(StepRunner, "forward")
    count(ModelDrafter, "_launch")
    count(DrafterLoop, "_reading", lambda *_, is_prompt: is_prompt)
    return counts


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [
        ("qwen3_5_moe", "MTP"),
        ("deepseek_v3", "MTP"),
        ("kimi", "NGRAM"),
        ("deepseek_v3 split", "MTP"),
        ("llama", "DDTREE"),
        ("llama", "EAGLE3"),
        ("llama", "STANDALONE"),
    ],
)
def test_no_request_needs_a_kernel_that_is_not_compiled_and_a_step_waits_for_the_device_once(
    family, algorithm, byte_tokenizer_path, tmp_path, binaries, allowed_waits
):
    family, _, is_split = family.partition(" ")
    model, rng = write_model(tmp_path / "target", family, max_position_embeddings=2048), random.Random(0)
    settings = {"speculative_algorithm": algorithm, "max_running_requests": 8, "chunked_prefill_size": 512}
    if algorithm == "MTP":
        model = write_release(tmp_path / "release", model, family)
    elif algorithm != "NGRAM":
        path = model if algorithm == "STANDALONE" else write_random_drafter(tmp_path / "drafter", algorithm)
        settings["speculative_draft_model_path"] = path
    prompts = random_prompts([int(1500 ** rng.random()) for _ in range(24)])
    prompts += [[*prompt, 1, 2, 3] for prompt in prompts[:8]]  # Prefix hits.
    fields = [{"temperature": 1, "seed": 1, "max_tokens": rng.randint(1, 30)} | rng.choice(EXTRAS) for _ in prompts]
    with (
        split_among_one() if is_split else contextlib.nullcontext(),
        start(model, device="cuda", dtype="bfloat16", tokenizer_path=byte_tokenizer_path, **settings) as engine,
        ThreadPoolExecutor(8) as clients,
    ):
        compiled = set(binaries)
        WAITS.clear(), allowed_waits.clear()
        results = list(clients.map(lambda prompt, own: engine.generate(prompt, **own), prompts, fields))
        results += [engine.generate(prompt, **own) for prompt, own in zip(prompts[:6], fields, strict=False)]
        for count in (
            1,
            2,
            3,
            5,
            9,
            17,
            33,
            65,
            130,
            600,
        ):  # Positions to score, which is the height of the head's input.
            engine.generate(random_prompts([count + 1])[0], max_tokens=0, prompt_logprobs=1)
    assert accepted(results) > 0
    assert sorted(map(str, binaries - compiled)) == []
    assert WAITS.total() > 30 and not WAITS - allowed_waits
