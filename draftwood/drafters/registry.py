"""Chooses a drafter from the settings, and refuses one that does not fit the target."""

import logging
from dataclasses import replace
from typing import Any

from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.bundled import find_bundled
from draftwood.drafters.dflash.drafter import DFlashSpec
from draftwood.drafters.dflash.format import DFlashFormat
from draftwood.drafters.eagle.eagle3 import Eagle3Spec
from draftwood.drafters.eagle.format import Eagle3Format
from draftwood.drafters.eagle.mtp import MtpSpec, has_mtp_head
from draftwood.drafters.light.compression import Compression, read_added_tokens
from draftwood.drafters.lookup.drafter import LookupSpec
from draftwood.drafters.lookup.merged import MergedSpec
from draftwood.drafters.published import read_format
from draftwood.drafters.recurrent import RecurrentSpec
from draftwood.drafters.standalone import StandaloneSpec
from draftwood.drafters.tapped import TappedSpec
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec

logger = logging.getLogger("draftwood")

# Tree size, depth and width. A CPU verifies three to ten tokens for the price of one, and a GPU far more.
_SHAPES = {
    "NGRAM": {"cpu": (12, 11, 3), "cuda": (16, 12, 4)},
    "STANDALONE": {"cpu": (12, 7, 3), "cuda": (16, 6, 4)},
    "EAGLE3": {"cpu": (12, 7, 4), "cuda": (32, 6, 8)},
    "MTP": {"cpu": (8, 4, 3), "cuda": (16, 5, 4)},
    "DDTREE": {"cpu": (12, 15, 64), "cuda": (32, 15, 64)},
    "DSPARK": {"cpu": (12, 15, 4), "cuda": (32, 15, 8)},
    "DFLASH": {"cpu": (12, 15, 1), "cuda": (16, 15, 1)},
}
# By then a CPU's pass is bound by arithmetic. On a GPU, every step would pay for the longer paths in its graphs.
_RUN_DEPTHS = {"cpu": 47, "cuda": 15}


def choose_drafter(
    config: EngineConfig, target: ModelSpec, device: str, prefill_size: int, start: Checkpoint | None = None
) -> DrafterSpec | None:
    """`start` takes the place of the configured draft model."""
    algorithm, path = config.speculative_algorithm, start.name if start else config.speculative_draft_model_path
    algorithm = {"NEXTN": "MTP", "EAGLE": "EAGLE3" if path else "MTP"}.get(algorithm, algorithm)
    config = replace(config, speculative_algorithm=algorithm)
    if algorithm == "NONE":
        return None
    if algorithm in ("NGRAM", "MTP") and path and not (algorithm == "MTP" and _is_target(path, target)):
        raise ConfigError(
            f"{algorithm} takes no draft model; drop --speculative-draft-model-path or --speculative-algorithm."
        )
    spec = _read_mtp(config, target, device) if algorithm == "MTP" or (algorithm == "auto" and not path) else None
    if spec is None and (checkpoint := start or (Checkpoint.locate(path) if path else find_bundled(target, algorithm))):
        spec = _read(checkpoint, config, target, device, prefill_size)
    if spec is None and algorithm not in ("auto", "NGRAM"):
        need = (
            "a small model with the target's vocabulary" if algorithm == "STANDALONE" else "a drafter for this target"
        )
        raise ConfigError(f"{algorithm} needs {need}: --speculative-draft-model-path.")
    if config.taps and not isinstance(spec, TappedSpec):
        raise ConfigError("Only EAGLE-3, DFlash and DSpark drafters read layers; drop --speculative-target-layer-ids.")
    if spec is None:
        return LookupSpec(**_lookup_shape(config, None, device))
    if not config.disable_light_drafter:
        spec = replace(spec, compression=_compression(config, target))
    if config.disable_ngram_merge:
        return spec
    ngrams = _lookup_shape(config, spec.tree_size, device)
    ngrams.update(name=spec.name, depth=max(spec.depth, ngrams["depth"]))
    return MergedSpec(**ngrams, taps=spec.taps, dtype=spec.dtype, model=spec)


def _compression(config: EngineConfig, target: ModelSpec) -> Compression:
    compression = Compression()
    if target.load_format == "hollow" or target.architecture.vocab_size <= compression.common_tokens:
        return compression
    tokenizer = Checkpoint.locate(config.tokenizer_path) if config.tokenizer_path else target.checkpoint
    return replace(compression, added_tokens=read_added_tokens(tokenizer))


def _is_target(path: str, target: ModelSpec) -> bool:
    return Checkpoint.locate(path).name == target.checkpoint.name


def _read_mtp(config: EngineConfig, target: ModelSpec, device: str) -> DrafterSpec | None:
    arch, is_asked_for = target.architecture, config.speculative_algorithm == "MTP"
    if arch.mtp and has_mtp_head(target):
        common = _shape("MTP", config, device)
        return MtpSpec(**common, target=target, taps=(arch.num_layers,), dtype=target.dtype)
    name = target.checkpoint.name
    problem = f"The config of {name} declares an MTP head, but its weights lack one" if arch.mtp else None
    if is_asked_for:
        raise ConfigError(f"{problem or f'{name} has no MTP head'}; drop --speculative-algorithm, or choose another.")
    if problem:
        logger.warning(f"{problem}. Going on without it.")
    return None


def _shape(algorithm: str, config: EngineConfig, device: str) -> dict[str, Any]:
    size, depth, width = _SHAPES[algorithm][device]
    size = config.speculative_num_draft_tokens or max(size, (config.speculative_num_steps or 0) + 1)
    if size == 1:
        raise ConfigError(
            "--speculative-num-draft-tokens counts the root, so 1 leaves no draft; "
            "give 2 or more, or --speculative-algorithm NONE."
        )
    return {
        "name": algorithm,
        "tree_size": size,
        "depth": min(config.speculative_num_steps or depth, size - 1),
        "width": 1 if algorithm == "DFLASH" else min(config.speculative_eagle_topk or width, size - 1),
        "shares_noise": not config.disable_shared_noise,
    }


def _lookup_shape(config: EngineConfig, size: int | None, device: str) -> dict[str, Any]:
    """A prediction's run stays within the limits that the user has set, and within a GPU's graphs."""
    shape = _shape("NGRAM", replace(config, speculative_num_draft_tokens=size) if size else config, device)
    shape["run_depth"] = 0 if config.speculative_num_steps else _RUN_DEPTHS[device]
    if config.speculative_num_draft_tokens or device == "cuda":
        shape["run_depth"] = min(shape["run_depth"], shape["tree_size"] - 1)
    return shape


def _read(checkpoint: Checkpoint, config: EngineConfig, target: ModelSpec, device: str, prefill: int) -> DrafterSpec:
    stored = checkpoint.read_json("config.json")
    with checkpoint.reading_config():
        form = read_format(stored, target.architecture)
        possible = form.algorithms if form else ("STANDALONE",)
        algorithm = possible[0] if config.speculative_algorithm == "auto" else config.speculative_algorithm
        if algorithm not in possible:
            raise ConfigError(f"it drafts for {' or '.join(possible)}, not {algorithm}; drop --speculative-algorithm.")
        if form and config.taps:
            if len(config.taps) != len(form.taps):
                raise ConfigError(f"it reads {len(form.taps)} layers; give --speculative-target-layer-ids that many.")
            form = replace(form, taps=config.taps, other_numbering=-1)
        if form:
            form.require_fit(target.architecture)

    like = algorithm
    if isinstance(form, DFlashFormat) and algorithm != "DFLASH":  # Nodes with logits of their own cost more.
        like = "DSPARK" if form.transition else "DDTREE"
    common = _shape(like, config, device)
    common["name"] = algorithm
    if form is None:
        model = ModelSpec.read(checkpoint, config.dtype, target.load_format)
        _require_same_vocabulary(target, model)
        model.check_files()
        vocab_size = target.architecture.vocab_size
        return (RecurrentSpec if model.architecture.is_recurrent else StandaloneSpec)(
            **common, dtype=model.dtype, model=model, target_vocab_size=vocab_size, max_catch_up=prefill
        )

    common |= {"checkpoint": checkpoint, "target": target, "taps": form.taps, "dtype": target.dtype}
    spec = (
        Eagle3Spec(**common, format=form)
        if isinstance(form, Eagle3Format)
        else replace(DFlashSpec(**common, format=form), depth=min(common["depth"], form.depth))
    )
    if checkpoint.commit is None:  # The Hub's are downloaded by the drafter's node.
        spec.open_weights()  # Checks that the files are whole.
    return spec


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
