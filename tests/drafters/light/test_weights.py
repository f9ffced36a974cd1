from dataclasses import replace

import pytest
import torch

from draftwood import ConfigError, EngineConfig
from draftwood.core.request_table import RequestTable
from draftwood.drafters.light.compression import ROUNDING, Compression, light_loader
from draftwood.drafters.registry import choose_drafter
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.layout import HOST
from draftwood.kernels.quantize import quantize
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Coding
from draftwood.models.layers.rounding import RoundingLoader
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.loading.quantization import read_quantization
from draftwood.models.loading.rounded import RoundedWeights
from draftwood.models.loading.weights import ALL, DummyWeights
from draftwood.models.registry import ModelSpec
from tests.support.compression import small
from tests.support.drafting import load_drafter, propose, rounds
from tests.support.models.quantizers import CONFIGS
from tests.support.models.releases import WITH_MTP, read_checkpoint, write_checkpoint

EXPERTS = "model.layers.1.mlp.experts", "up_proj", 4, (40, 64)


def lightly(source):
    return RoundedWeights(source, ReferenceKernels(HOST, torch.float32), ROUNDING)


def choose(model, device="cuda", load_format="auto", **settings):
    target = ModelSpec.read(Checkpoint.locate(model), "float32", load_format)
    return choose_drafter(EngineConfig(disable_ngram_merge=True, **settings), target, device, 64)


@pytest.mark.parametrize("config", [None, {"quant_method": "fp8", "weight_block_size": [16, 16]}], ids=["16", "8"])
def test_experts_are_read_a_band_at_a_time(config, monkeypatch):
    source, sizes = DummyWeights(read_quantization(config)), []
    expected = quantize(source.experts(*EXPERTS, slice(3, 40), ALL), Coding.INT4, HOST)

    def noted(*arguments, read=source.experts):
        sizes.append((stack := read(*arguments)).codes.numel())
        return stack

    monkeypatch.setattr(source, "experts", noted)
    monkeypatch.setattr("draftwood.models.loading.rounded._BAND", 2000)
    found = lightly(source).experts(*EXPERTS, slice(3, 40), ALL)
    assert found.coding is Coding.INT4 and torch.equal(found.unpack(), expected.unpack()) and max(sizes) <= 2000


@pytest.mark.parametrize("form", ["modelopt", "int4"])
def test_experts_in_4_bits_stay_as_they_are(form):
    source = DummyWeights(read_quantization(CONFIGS[form]))
    stored, found = (each.experts(*EXPERTS, ALL, ALL) for each in (source, lightly(source)))
    assert found.coding is stored.coding and torch.equal(found.codes, stored.codes)


def test_the_projection_of_the_targets_hidden_states_keeps_its_bits():
    weights = lightly(DummyWeights())
    assert [weights.matrix(name, (8, 8)).coding for name in ("fc", "midlayer.mlp.up_proj")] == [
        Coding.PLAIN,
        Coding.INT8,
    ]


def root_logits(spec, drafter):
    found = [propose(drafter, requests, 1)[1] for requests, _, _ in rounds(spec, drafter, 3)]
    return torch.stack([logits for each in found for *_, logits in each])


@pytest.mark.parametrize("kind", [*WITH_MTP, "EAGLE3", "DDTREE"])
def test_quantized_drafters_keep_their_logits(kind, releases, tiny, random_drafters, monkeypatch):
    """Closely where rounding is left out, which shows that all else is exact."""
    spec, drafter = load_drafter(*((releases[kind], None) if kind in WITH_MTP else (tiny, random_drafters[kind])))
    expected = root_logits(spec, drafter)

    def errors(backend="reference"):
        kernels = choose_kernels(HOST, torch.float32, 1, backend)
        light = replace(spec, compression=Compression(quantizes=True)).load(kernels)
        light.allocate(RequestTable(3, 128), 24)
        return (root_logits(spec, light) - expected).norm(dim=1) / expected.norm(dim=1)

    for backend in "reference", "auto":
        assert 0.001 < errors(backend).median() < (0.15 if kind in ("qwen3_5_moe", "deepseek_v3") else 0.03)
    monkeypatch.setattr(ReferenceKernels, "quantize", lambda _, stack, *__: stack)
    monkeypatch.setattr("draftwood.models.loading.rounded.join", lambda stacks: stacks[0])
    assert errors().max() < 1e-4


@pytest.mark.parametrize("kind", [*WITH_MTP, "EAGLE3", "DDTREE", "STANDALONE"])
def test_hollow_and_dummy_weights_take_as_much_as_stored_ones(kind, releases, tiny, random_drafters):
    model, path = (releases[kind], None) if kind in WITH_MTP else (tiny, random_drafters.get(kind, tiny))
    sizes = {}
    for load_format in "auto", "dummy", "hollow":
        spec = choose(model, "cuda", load_format, speculative_draft_model_path=path)
        kernels = ReferenceKernels(torch.device("meta"), torch.bfloat16)
        sizes[load_format] = replace(spec, compression=small(quantizes=True)).load(kernels).weight_bytes
    assert sizes["auto"] == sizes["dummy"] == sizes["hollow"]
    assert sizes["hollow"] < 0.8 * replace(spec, compression=None).load(kernels).weight_bytes


def test_it_is_quantized_where_that_is_faster_and_one_setting_turns_all_off(releases):
    model = releases["qwen3_5"]
    for backend in "auto", "reference":
        kernels = choose_kernels(HOST, torch.float32, 1, backend)
        loader = light_loader(DummyWeights(), kernels, choose(model, "cpu").compression)
        assert isinstance(loader, RoundingLoader) == (kernels.name != "reference")
    assert choose(model, disable_light_drafter=True).compression is None


def test_a_light_standalone_drafter_is_whole_or_refused(tiny, tmp_path):
    config, tensors = read_checkpoint(tiny)
    path = write_checkpoint(tmp_path, config, tensors | {"model.layers.0.gate": torch.zeros(1)})
    with pytest.raises(ConfigError, match=r"does not use, such as model\.layers\.0\.gate"):
        choose(tiny, speculative_draft_model_path=path).load(ReferenceKernels(HOST, torch.float32))
