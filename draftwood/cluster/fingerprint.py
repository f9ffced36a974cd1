"""A digest of what decides an engine's answers. Ranks, devices, kernels and drafters change only their rounding."""

import hashlib
from pathlib import Path

from draftwood.core.config import EngineConfig
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec

_SETTINGS = "load_format", "dtype", "kv_cache_dtype", "reasoning_parser", "tool_call_parser"
_FILES = "*config.json", "*token*", "vocab.*", "merges.txt", "chat_template.*", "*.safetensors"
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 14


def fingerprint(config: EngineConfig, model: Checkpoint, tokenizer: Checkpoint, template: str | None) -> str:
    """It downloads no weights."""
    contents = [*map(_contents, dict.fromkeys([model, tokenizer]))]
    facts = [*(getattr(config, name) for name in _SETTINGS), contents, template]
    # These count only if set, so that outputs from before the settings existed still resume.
    if config.template_defaults:
        facts.append(config.default_chat_template_kwargs)
    if config.quantization != "auto" and ModelSpec.read(model, "auto", "auto").quantized(config.quantization).rounding:
        facts.append(config.quantization)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _contents(checkpoint: Checkpoint) -> str:
    """Times of change would not do, since a copy of a folder on another node has its own."""
    if checkpoint.commit:
        return checkpoint.commit
    names = sorted(name for name in checkpoint.files if any(map(Path(name).match, _FILES)))
    return ascii([(name, _sampled(checkpoint.path(name))) for name in names])


def _sampled(path: Path) -> str:
    """A small file is read whole, and a shard of weights at even steps."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{size} {digest.hexdigest()}"
