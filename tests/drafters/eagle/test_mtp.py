import pytest
import torch

from draftwood import ConfigError
from tests.support.drafting import load_drafter, propose, rounds
from tests.support.engines import start
from tests.support.models.checkpoints import oracle
from tests.support.models.releases import WITH_MTP, mtp_oracle, read_checkpoint, write_checkpoint


@torch.no_grad()
def oracle_logits(model, tokens, hidden, branch):
    """Runs the whole text again for each step of the branch."""
    target, layer = oracle(model), mtp_oracle(model)
    features, tokens = target.model.norm(hidden[:, 0])[None], list(tokens[1:])
    for token in [*branch, None]:
        positions = torch.arange(len(tokens))[None]
        embedded, mask = target.model.embed_tokens(torch.tensor([tokens])), torch.full((len(tokens),) * 2, -torch.inf)
        is_qwen = "qwen" in target.config.model_type
        angles = target.model.rotary_emb(embedded, positions.expand(3, 1, -1) if is_qwen else positions)
        last = layer(embedded, features, angles, mask.triu(1)[None, None], positions, None)[:, -1:]
        features, tokens = torch.cat([features, last], dim=1), [*tokens, token]
    return target.lm_head(last)[0, 0]


@pytest.mark.parametrize("family", WITH_MTP)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_auto_finds_the_head_and_its_logits_equal_transformers(families, releases, family, backend):
    spec, drafter = load_drafter(releases[family], None, speculative_eagle_topk=2, kernel_backend=backend)
    depths = set()
    for requests, hidden, _ in rounds(spec, drafter, 3):
        for request, branch, _, logits in propose(drafter, requests, 3)[1]:
            expected = oracle_logits(families[family], request.tokens, hidden[request.id], branch)
            torch.testing.assert_close(logits, expected, atol=2e-4, rtol=2e-4)
            depths.add(len(branch))
    assert (spec.name, depths) == ("MTP", {0, 1, 2})


@pytest.mark.parametrize("name", ["nextn", "EAGLE"])
def test_sglangs_names_for_it(releases, name):
    assert load_drafter(releases["qwen3_5"], None, speculative_algorithm=name)[0].name == "MTP"


def test_a_head_that_is_declared_and_missing_is_reported(releases, tmp_path, caplog):
    config, tensors = read_checkpoint(releases["qwen3_5"])
    model = write_checkpoint(tmp_path, config, {name: t for name, t in tensors.items() if not name.startswith("mtp.")})
    with start(model, speculative_algorithm="auto") as engine:
        assert engine.generate([1, 2], max_tokens=3).completion_tokens == 3
    assert "declares an MTP head, but its weights lack one" in caplog.text and "with NGRAM drafts" in caplog.text
    with pytest.raises(ConfigError, match="its weights lack one"):
        start(model, speculative_algorithm="MTP")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("mtp.fc.weight"), "lacks the tensor mtp.fc.weight"),
        (
            lambda tensors: tensors.update({"mtp.layers.0.gate": torch.zeros(1)}),
            "does not use, such as mtp.layers.0.gate",
        ),
    ],
)
def test_a_head_is_whole_or_refused(releases, tmp_path, change, message):
    config, tensors = read_checkpoint(releases["qwen3_5"])
    change(tensors)
    with pytest.raises(ConfigError, match=message):
        start(write_checkpoint(tmp_path, config, tensors), speculative_algorithm="auto")


def test_what_cannot_draft_is_refused(releases):
    with pytest.raises(ConfigError, match="has no MTP head"):
        start(releases["kimi"], speculative_algorithm="MTP")
