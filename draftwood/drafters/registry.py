"""Chooses a drafter from the settings, and refuses one that does not fit the target."""

from typing import Any

from draftwood.config import EngineConfig
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.ngram import NgramSpec
from draftwood.drafters.standalone import StandaloneSpec
from draftwood.errors import ConfigError
from draftwood.models.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec

# Tree size, depth and width. A CPU verifies about six tokens for the price of one, and a GPU far more.
_SHAPES = {
    ("NGRAM", "cpu"): (12, 11, 3),
    ("NGRAM", "cuda"): (16, 12, 4),
    ("STANDALONE", "cpu"): (6, 5, 3),
    ("STANDALONE", "cuda"): (16, 6, 4),
}


def choose_drafter(config: EngineConfig, target: ModelSpec, device: str, prefill_size: int) -> DrafterSpec | None:
    algorithm, path = config.speculative_algorithm, config.speculative_draft_model_path
    if algorithm == "auto":
        algorithm = "STANDALONE" if path else "NGRAM"
    if algorithm == "NONE":
        return None

    size, depth, width = _SHAPES[algorithm, device]
    size = config.speculative_num_draft_tokens or max(size, (config.speculative_num_steps or 0) + 1)
    if size == 1:
        raise ConfigError(
            "--speculative-num-draft-tokens counts the root, so 1 leaves no draft; "
            "give 2 or more, or --speculative-algorithm NONE."
        )
    shape: dict[str, Any] = {
        "name": algorithm,
        "tree_size": size,
        "depth": min(config.speculative_num_steps or depth, size - 1),
        "width": min(config.speculative_eagle_topk or width, size - 1),
    }
    if algorithm == "NGRAM":
        if path:
            raise ConfigError("NGRAM uses no draft model; drop --speculative-draft-model-path, or choose STANDALONE.")
        return NgramSpec(**shape)

    if not path:
        raise ConfigError(
            "STANDALONE needs a small model with the target's vocabulary: --speculative-draft-model-path."
        )
    model = ModelSpec.read(Checkpoint.locate(path), config.dtype, config.load_format)
    _require_same_vocabulary(target, model)
    model.fetch()
    return StandaloneSpec(
        **shape,
        dtype=model.dtype,
        model=model,
        target_vocab_size=target.architecture.vocab_size,
        max_rows=config.max_running_requests,
        max_catch_up=prefill_size,
    )


def _require_same_vocabulary(target: ModelSpec, draft: ModelSpec) -> None:
    """Tokenizers decide where both have one, since models of one family pad their tables to different sizes."""
    sizes = [spec.architecture.vocab_size for spec in (draft, target)]
    if all("tokenizer.json" in spec.checkpoint.files for spec in (draft, target)):
        tables = [spec.checkpoint.read_json("tokenizer.json").get("model", {}).get("vocab") for spec in (draft, target)]
        same = tables[0] == tables[1]
    else:
        same = sizes[0] == sizes[1]
    if not same:
        raise ConfigError(
            f"The drafter {draft.checkpoint.name} ({sizes[0]} tokens) has another vocabulary than the target "
            f"({sizes[1]} tokens); choose a drafter from the target's family, or --speculative-algorithm NGRAM."
        )
