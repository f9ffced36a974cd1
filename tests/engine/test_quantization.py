"""`--quantization` and bfloat16 arithmetic, through an engine."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from draftwood import ConfigError, EngineConfig
from draftwood.cluster.resolve import fingerprint_of
from draftwood.kernels.cpu.kernels import CpuKernels
from draftwood.kernels.reference.kernels import ReferenceKernels
from tests.support.builds import TUNED
from tests.support.drafters import Scripted
from tests.support.engines import accepted, start, start_on_threads, tokens_of
from tests.support.models.checkpoints import FAMILIES, oracle, random_prompts
from tests.support.models.quantized import by_definition, write_quantized

PROMPTS = random_prompts([1, 16, 37])
FIELDS = {"max_tokens": 24, "seed": 3, "temperature": 1, "logprobs": True, "ignore_eos": True}
WITHOUT_LATENTS = [family for family in FAMILIES if family not in ("kimi", "deepseek_v3")]

needs_tuned = pytest.mark.skipif(not TUNED, reason="the C kernels do not run here")


def logprobs_of(results):
    return [[entry.logprob for entry in result.logprobs] for result in results]


def rounded(values, bits):
    """As llama.cpp's Q8_0 and Q4_0 round weights, and its products their inputs."""
    groups = F.pad(values, (0, -values.shape[-1] % 32)).unflatten(-1, (-1, 32))
    largest = groups.gather(-1, groups.abs().argmax(dim=-1, keepdim=True))
    scales = largest / 127 if bits == 8 else largest / -8
    codes = (groups / scales).nan_to_num(0).round().clamp(max=127 if bits == 8 else 7)
    return (codes * scales).flatten(-2)[..., : values.shape[-1]]


@torch.no_grad()
def relative_error(engine, model, bits):
    """The engine's error in the logprobs of some text, as a share of that of transformers when it rounds likewise."""
    texts, simple = random_prompts([60] * 4), copy.deepcopy(oracle(model))
    for name, weight in simple.named_parameters():
        if "_proj" in name or "lm_head" in name:
            weight.copy_(rounded(weight, 8 if "lm_head" in name else bits) if weight.ndim > 1 else weight)
    for module in simple.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], 8))
    tokens, results = torch.tensor(texts), engine.generate(texts, max_tokens=1, prompt_logprobs=0)
    exact, theirs = (
        each(tokens[:, :-1]).logits.log_softmax(dim=2).gather(2, tokens[:, 1:, None])[..., 0]
        for each in (oracle(model), simple)
    )
    ours = torch.tensor([[entry.logprob for entry in result.prompt_logprobs[1:]] for result in results])
    return (ours - exact).abs().median() / (theirs - exact).abs().median()


def weight_bytes(engine):
    return engine.stats()["processes"][1]["weight_bytes"]


@needs_tuned
@pytest.mark.parametrize("family", WITHOUT_LATENTS)
@pytest.mark.parametrize("width", ["float32", "bfloat16", "int8", "int4"])
def test_neither_batches_nor_trees_nor_chunks_nor_fusing_change_a_bit(families, family, width):
    settings = {"quantization" if "int" in width else "dtype": width}
    with mock.patch.object(CpuKernels, "fuse_layers", return_value=None), start(families[family], **settings) as engine:
        alone = [engine.generate(prompt, **FIELDS) for prompt in PROMPTS]
    drafter = Scripted(manner="random", texts=[p + t for p, t in zip(PROMPTS, tokens_of(alone), strict=True)])
    with start(families[family], drafter=drafter, chunked_prefill_size=19, **settings) as engine:
        together = engine.generate(PROMPTS, **FIELDS)
    assert (tokens_of(together), logprobs_of(together)) == (tokens_of(alone), logprobs_of(alone))
    assert accepted(together) > 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("tp_size", "backend"), [(1, "auto"), (2, "auto"), (1, "reference")])
@pytest.mark.slow
def test_fewer_bits_take_less_memory_and_stay_near_transformers(families, family, tp_size, backend):
    sizes = {}
    for quantization, bits in ("auto", None), ("int8", 8), ("int4", 4):
        with start_on_threads(families[family], tp_size, quantization=quantization, kernel_backend=backend) as engine:
            assert not bits or 0.1 < relative_error(engine, families[family], bits) < 1.5
            sizes[quantization] = weight_bytes(engine)
    assert sizes["int4"] < sizes["int8"] < 0.6 * sizes["auto"]


@needs_tuned
@pytest.mark.parametrize("tp_size", [1, 2])
def test_an_int4_checkpoint_keeps_its_weights_and_takes_the_integer_path(tmp_path, tp_size):
    quantized, unpacked = write_quantized(tmp_path, "int4", by_definition)
    with (
        start_on_threads(quantized, tp_size, quantization="int8") as engine,
        mock.patch.object(ReferenceKernels, "run_experts") as in_floats,
    ):
        assert relative_error(engine, unpacked, 8) < 1.5
    in_floats.assert_not_called()


@pytest.mark.parametrize("form", ["modelopt", "fp8"])
def test_other_stored_formats_stay_beside_the_integers(tmp_path, form):
    quantized, unpacked = write_quantized(tmp_path, form, by_definition)
    with start(quantized, quantization="int8") as engine:
        assert 0.01 < relative_error(engine, unpacked, 8) < 1.5


def test_only_what_changes_weights_changes_the_fingerprint(tiny, tmp_path):
    def fingerprints(model, *names):
        return {fingerprint_of(EngineConfig.from_keywords({"model": model, "quantization": name})) for name in names}

    assert len(fingerprints(tiny, "auto", "int8", "int4", "fp8")) == 4
    assert len(fingerprints(write_quantized(tmp_path, "fp8", by_definition)[0], "auto", "fp8", "modelopt_fp4")) == 1


def test_an_unknown_method_is_refused_with_the_known_ones():
    with pytest.raises(ConfigError, match="--quantization must be one of auto, int8, int4, fp8, not 'q4_0'"):
        EngineConfig.from_keywords({"quantization": "q4_0"})


@pytest.mark.parametrize("method", ["modelopt_fp4", "AWQ", "hqq", "fp4", "None", "", False, None])
def test_the_name_of_a_checkpoints_format_rounds_nothing(method):
    assert EngineConfig.from_keywords({"quantization": method}).quantization == "auto"
