"""The differentiable twins, started from published checkpoints, against those publishers' own code."""

import math

import pytest
import torch

from draftwood import EngineConfig
from draftwood.core.messages.step import Sampling
from draftwood.drafters.compact import DrafterWeights, shrink
from draftwood.drafters.tapped import read_token_ids
from draftwood.drafters.training import student as students
from draftwood.drafters.training.data import Batches
from draftwood.drafters.training.muon import muon_step
from draftwood.drafters.training.recordings import Recording
from draftwood.drafters.training.trainer import make_student
from draftwood.launch.cli.offline import Offline
from tests.support.models.checkpoints import oracle
from tests.support.models.oracles import (
    DFLASH,
    DSPARK,
    EAGLE3,
    LATENT_EAGLE3,
    DFlashOracle,
    Eagle3Oracle,
    LatentEagle3Oracle,
    save,
)

TAPS = {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 7}


def student_of(tiny, path):
    """With a pack of two random texts."""
    spec = Offline(EngineConfig(model=tiny, device="cpu")).drafter(speculative_draft_model_path=path)
    reduced = read_token_ids(weights := spec.open_weights(), spec.format.draft_vocab_size, 258, is_stored=True)
    ids = torch.arange(258) if reduced is None else torch.from_numpy(reduced)
    (student := make_student(spec.format, spec.target, ids, 3)).start_from(weights)
    torch.manual_seed(0)
    texts = [
        Recording(
            ids[torch.randint(len(ids), [size + 1])], 3 * torch.randn(size, len(spec.taps) + 1, 56), 5, Sampling()
        )
        for size in (12, 17)
    ]
    student.measure_taps(pack := next(Batches(texts, 19, None, 0).on(torch.device("cpu"))))
    return student, pack


def assert_trains_on(student, pack, wanted_after, monkeypatch):
    """Each row of logits in the loss is one of those that follow some anchor. So are the published tensors'."""
    seen, score = [], students.Labels.score
    monkeypatch.setattr(students.Labels, "score", lambda *given: seen.append(given[1]) or score(*given))
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)  # Every chain goes on.
    student.loss(pack, student.label(pack))
    wanted = []
    for anchor in pack.is_answer.nonzero()[:, 0].tolist():
        first, end = anchor - pack.positions[anchor], anchor + pack.remaining[anchor] + 1
        hidden = pack.taps[first:anchor].unflatten(1, (-1, 56))
        wanted += wanted_after(pack.tokens[first : anchor + 1].tolist(), hidden, pack.tokens[anchor + 1 : end].tolist())
    rows, wanted = torch.cat(seen).detach().log_softmax(1), torch.stack(wanted).log_softmax(1)
    assert len(rows) == len(wanted) > 45
    assert torch.cdist(rows, wanted, p=torch.inf).min(1).values.max() < 2e-3


def assert_publishes(student, tensors):
    found = student.tensors()
    assert {name for name in tensors if not name.startswith("confidence")} <= set(found) <= {*tensors, "d2t", "t2d"}
    for name in set(found) & set(tensors):
        torch.testing.assert_close(found[name].float(), tensors[name].float(), rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        EAGLE3 | TAPS,
        EAGLE3 | TAPS | {"fc_norm": True, "norm_output": True, "hidden_size": 40, "target_hidden_size": 56},
        EAGLE3 | TAPS | {"norm_before_residual": True, "norm_before_fc": True},
        EAGLE3 | TAPS | {"use_sliding_window": True, "sliding_window": 7},
        LATENT_EAGLE3,
    ],
    ids=["plain", "3.1", "speculators", "sliding", "latent"],
)
def test_eagle3(tiny, tmp_path, config, monkeypatch):
    expected = (LatentEagle3Oracle if config is LATENT_EAGLE3 else Eagle3Oracle)(config)
    student, pack = student_of(tiny, save(tmp_path, config, expected.tensors()))

    def after(tokens, hidden, drafts):
        unseen = range(len(tokens) - config.get("sliding_window", 99))
        return [expected.logits(tokens, hidden, drafts[:depth], unseen) for depth in range(min(len(drafts) + 1, 3))]

    assert_trains_on(student, pack, after, monkeypatch)
    assert_publishes(student, expected.tensors())


@pytest.mark.parametrize(
    "flags",
    [
        {},
        SLIDING,
        SLIDING | {"sliding_window": 3, "is_causal": False},
        {"attention_bias": True, "dflash_config": DFLASH["dflash_config"] | {"input_embedding_scale": 3.0}},
    ],
    ids=["plain", "sliding", "a window narrower than the block", "scaled"],
)
def test_dflash(tiny, tmp_path, flags, monkeypatch):
    expected = DFlashOracle(DFLASH | flags, tiny)
    student, pack = student_of(tiny, save(tmp_path, DFLASH | flags, expected.model.state_dict()))
    after = lambda tokens, hidden, drafts: expected.logits(tokens, hidden)[1 : len(drafts) + 2]  # noqa: E731
    assert_trains_on(student, pack, after, monkeypatch)
    assert_publishes(student, expected.model.state_dict())


@pytest.mark.parametrize("kind", ["vanilla", "gated"])
def test_dspark(tiny, tmp_path, kind, monkeypatch):
    config = DSPARK | {"dflash_config": DSPARK["dflash_config"] | {"markov_head_type": kind}}
    expected = DFlashOracle(config, tiny)
    student, pack = student_of(tiny, save(tmp_path, config, expected.model.state_dict()))

    def after(tokens, hidden, drafts):
        x = expected.block(tokens, hidden)[:, : (above := torch.tensor([[tokens[-1], *drafts[:4]]])).shape[1]]
        return expected.model.apply_logits_head(expected.target.lm_head(x), prev_token_ids=above, hidden_states=x)[0]

    assert_trains_on(student, pack, after, monkeypatch)
    assert_publishes(student, expected.model.state_dict())


def test_labels_are_the_targets_distribution_and_a_sample_of_columns_keeps_its_total(tiny, tmp_path, monkeypatch):
    student, pack = student_of(tiny, save(tmp_path, DFLASH, DFlashOracle(DFLASH, tiny).model.state_dict()))
    wanted = oracle(tiny).lm_head(oracle(tiny).model.norm(pack.final[pack.is_answer])).softmax(1).detach()
    torch.testing.assert_close(student.label(pack).probabilities, wanted, atol=1e-5, rtol=1e-3)

    for name, count in ("ALWAYS_SCORED", 16), ("_SAMPLED", 64), ("_COLUMN_MULTIPLE", 8):
        monkeypatch.setattr(students, name, count)
    odds = 0  # Of all other tokens against the first.
    for _ in range(400):
        labels = student.label(pack)
        assert len(labels.columns) % 8 == 0 and len(labels.columns.unique()) == len(labels.columns) < 130
        assert labels.columns[labels.following].equal(pack.next_tokens)
        odds += 1 / labels.probabilities[:, 0] / 400
    assert (odds * wanted[:, 0]).median() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_steps_as_torchs_does(shape):
    torch.manual_seed(0)
    ours, theirs, momentum = torch.zeros(shape), torch.zeros(shape), torch.zeros(shape)
    optimizer = torch.optim.Muon([theirs], 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        theirs.grad = torch.randn(shape)
        muon_step(ours, theirs.grad, momentum, 0.01, torch.float32)
        optimizer.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_eight_bits_keep_columns_that_differ_a_millionfold(tmp_path):
    torch.manual_seed(0)
    matrix = torch.randn(64, 48) * torch.logspace(-5, 1, 48) * (torch.arange(48) != 7)
    stored = shrink({"fc.weight": matrix, "norm.weight": torch.ones(48), "d2t": torch.arange(9)})
    save(tmp_path, {}, stored)
    weights = DrafterWeights([tmp_path / "model.safetensors"])
    errors = (weights.unpacked("fc", (64, 48)) - matrix).norm(dim=0) / matrix.norm(dim=0).clamp(min=math.ulp(1))
    assert stored["fc.weight"].itemsize == 1 and errors.max() < 0.01
    assert weights.read("d2t", [9]).tolist() == [*range(9)]
    weights.require_all_read(but="norm")
