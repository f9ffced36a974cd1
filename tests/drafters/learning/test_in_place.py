"""An update copies tensors into the serving drafter. That must give what loading those weights would."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from draftwood import EngineConfig
from draftwood.core.request_table import RequestTable
from draftwood.launch.cli.offline import Offline
from draftwood.models.loading.stored import HeldWeights
from tests.support.drafting import propose, rounds
from tests.support.models.oracles import write_random_drafter

FROZEN = "embed_tokens.weight", "lm_head.weight", "markov_head.markov_w2.weight", "d2t", "t2d"


@pytest.mark.parametrize("settings", [{}, {"disable_light_drafter": True}, {"kernel_backend": "reference"}], ids=str)
@pytest.mark.parametrize("algorithm", ["EAGLE3", "latent EAGLE3", "DFLASH", "DSPARK"])
def test_every_trained_tensor_is_overwritten(tiny, tmp_path, algorithm, settings):
    offline = Offline(EngineConfig(model=tiny, device="cpu", dtype="float32", **settings))
    spec = offline.drafter(speculative_draft_model_path=write_random_drafter(tmp_path, algorithm))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors |= {name: each * (1 + 0.3 * torch.randn_like(each)) for name, each in tensors.items() if name not in FROZEN}

    def logits(drafter):
        drafter.allocate(RequestTable(3, 128), 24)
        return torch.stack([row for *_, row in propose(drafter, next(rounds(spec, drafter))[0], 2)[1]])

    old, new = (each.load(offline.kernels()) for each in (spec, replace(spec, held=HeldWeights(tensors))))
    assert not torch.equal(logits(old), logits(new))
    for own, other in zip(old.trainable, new.trainable, strict=True):
        own.copy_(other)
    assert torch.equal(logits(old), logits(new))
