"""Chooses the drafter that learning starts from, and refuses one that cannot be trained."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.bundled import find_bundled
from draftwood.drafters.dflash.drafter import MASK_EMBEDDING
from draftwood.drafters.dflash.format import DFlashFormat, SelectorShape
from draftwood.drafters.eagle.mtp import has_mtp_head
from draftwood.drafters.learning.drafter import LearningSpec
from draftwood.drafters.learning.folder import LearningFolder
from draftwood.drafters.lookup.merged import MergedSpec
from draftwood.drafters.registry import choose_drafter
from draftwood.drafters.tapped import TappedSpec
from draftwood.drafters.training.recipe import Recipe
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec

_MOST_BATCH_TOKENS = 1536  # A GPU needs its memory for the cache.


@dataclass(frozen=True)
class _Untrained(Checkpoint):
    """A config without files."""

    config: dict[str, Any] = field(default_factory=dict, compare=False)

    def read_json(self, file: str) -> dict[str, Any]:
        return self.config


def choose_learner(config: EngineConfig, target: ModelSpec, device: str, prefill_size: int) -> DrafterSpec:
    """It goes on from the folder, or else from the configured drafter, or else starts an EAGLE-3 head from nothing."""
    assert config.speculative_learn
    if target.load_format == "dummy":
        raise ConfigError(
            "A drafter learns nothing from random weights; drop --load-format dummy or --speculative-learn."
        )
    folder, arch = LearningFolder(Path(config.speculative_learn)), target.architecture
    algorithm, path = config.speculative_algorithm, config.speculative_draft_model_path
    if algorithm in ("NONE", "NGRAM", "MTP", "NEXTN", "STANDALONE"):
        raise _cannot_learn(algorithm)
    if (start := folder.drafter()) and path:
        folder.require_origin(Checkpoint.locate(path))
    elif not (start or path or find_bundled(target, algorithm)):
        if algorithm in ("auto", "EAGLE") and arch.mtp and has_mtp_head(target):
            raise _cannot_learn("the model's MTP head")
        if algorithm in ("auto", "EAGLE3"):
            start = _Untrained(str(folder.path), frozenset(), config=_recipe("EAGLE3", target, device).config(arch))

    chosen = choose_drafter(config, target, device, prefill_size, start)
    lookups = chosen if isinstance(chosen, MergedSpec) else None
    if not isinstance(model := lookups.model if lookups else chosen, TappedSpec):
        raise _cannot_learn("a STANDALONE drafter")
    _require_twin(model)
    assert chosen
    if target.load_format == "hollow":
        return chosen
    stored = model.checkpoint.read_json("config.json")
    if stored.get("quantization_config"):
        raise _cannot_learn("a quantized drafter")
    if config.taps:  # This key comes before the others.
        ids = {"target_layer_ids": [tap - 1 for tap in config.taps]}
        stored = stored | ({"dflash_config": stored["dflash_config"] | ids} if "dflash_config" in stored else ids)
    shape = {each.name: getattr(chosen, each.name) for each in fields(DrafterSpec)}
    shape["taps"] = *model.taps, arch.num_layers
    return LearningSpec(
        **shape,
        model=model,
        lookups=lookups,
        config=stored,
        recipe=_recipe("DFLASH" if isinstance(model.format, DFlashFormat) else "EAGLE3", target, device),
        folder=folder,
    )


def _recipe(algorithm: str, target: ModelSpec, device: str) -> Recipe:
    """With the whole vocabulary, since no answers are known yet by which to reduce it."""
    recipe = Recipe.default(algorithm, target.architecture, device == "cuda")
    tokens = min(recipe.batch_tokens, _MOST_BATCH_TOKENS)
    return replace(recipe, draft_vocab_size=target.architecture.vocab_size, batch_tokens=tokens)


def _require_twin(spec: TappedSpec) -> None:
    if not isinstance(form := spec.format, DFlashFormat):
        if form.layers.num_layers > 1:
            raise _cannot_learn("EAGLE-3 with several layers")
    elif form.convolution or isinstance(form.transition, SelectorShape):
        raise _cannot_learn("DFlash2")
    elif form.logit_cap or form.logit_scale != 1 or MASK_EMBEDDING in spec.checkpoint.files:
        raise _cannot_learn("DFlash with scaled logits or a mask embedding")


def _cannot_learn(what: str) -> ConfigError:
    return ConfigError(
        f"--speculative-learn cannot train {what}; drop it, or name an EAGLE-3, DFlash or DSpark drafter. "
        "With --speculative-algorithm EAGLE3 and no drafter, it starts one from nothing."
    )
