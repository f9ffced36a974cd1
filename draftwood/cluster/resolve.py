"""Settles every default and finds every mistake that can be found before weights load."""

import logging
from dataclasses import replace
from pathlib import Path

import jinja2

from draftwood.cluster.fingerprint import fingerprint
from draftwood.core.config import EngineConfig
from draftwood.core.environment import nccl_settings
from draftwood.core.errors import ConfigError
from draftwood.core.files import read_text
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.learning.choice import choose_learner
from draftwood.drafters.registry import choose_drafter
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.loading.hub_token import HubToken
from draftwood.models.registry import ModelSpec
from draftwood.text.tokenizer import has_tokenizer, require_trust
from draftwood.workers.resolved_config import ResolvedConfig

logger = logging.getLogger("draftwood")

# On a CPU a longer chunk is no faster per token, and stalls the other streams for longer.
_PREFILL_SIZES = {"cpu": 256, "cuda": 4096}


def resolve(
    config: EngineConfig, gpus: int, drafter: DrafterSpec | None = None, *, hollow: bool = False
) -> ResolvedConfig:
    """With `hollow`, it needs configs alone, and the models have shapes without values."""
    device = config.device if config.device != "auto" else "cuda" if gpus else "cpu"
    if device == "cuda" and gpus < config.tp_size:
        remedy = f"use --tp-size {gpus}" if gpus else "check the driver and that torch is a CUDA build"
        raise ConfigError(
            f"--tp-size {config.tp_size} needs as many GPUs, and there are {gpus}; {remedy}, or --device cpu."
        )

    load_format = "hollow" if hollow else config.load_format
    target = ModelSpec.read(Checkpoint.locate(config.model, config.revision), config.dtype, load_format)
    target, architecture = target.quantized(config.quantization), target.architecture
    if device == "cpu" and config.quantization == "fp8" and target.rounding:
        logger.warning("On a CPU, FP8 weights are slower than 16-bit ones. --quantization int8 is faster than both.")
    if config.tp_size > architecture.max_tp_size:
        raise ConfigError(
            f"--tp-size {config.tp_size} would leave a rank of {config.model} without an attention head; "
            f"use at most {architecture.max_tp_size}."
        )
    context_length = config.context_length or architecture.max_positions
    if context_length > architecture.max_positions:
        raise ConfigError(
            f"--context-length {context_length} exceeds what {config.model} was trained for; "
            f"use at most {architecture.max_positions}."
        )
    tokenizer = Checkpoint.locate(config.tokenizer_path) if config.tokenizer_path else target.checkpoint
    if config.tokenizer_path and not has_tokenizer(tokenizer):
        raise ConfigError(f"--tokenizer-path {config.tokenizer_path} holds no tokenizer; name one with tokenizer.json.")
    if not hollow:
        require_trust(tokenizer, config.trust_remote_code)

    if config.trace_file:  # The controller has another working directory.
        config = replace(config, trace_file=str(Path(config.trace_file).expanduser().resolve()))
    if folders := config.speculative_allowed_dirs:
        config = replace(config, speculative_allowed_dirs=tuple(str(Path(f).expanduser().resolve()) for f in folders))
    if folder := config.speculative_learn:
        config = replace(config, speculative_learn=str(Path(folder).expanduser().resolve()))
    choose = choose_learner if folder else choose_drafter
    prefill_size = config.chunked_prefill_size or _PREFILL_SIZES[device]
    template = _read_template(config.chat_template) if config.chat_template else None
    resolved = ResolvedConfig(
        config=config,
        device=device,
        target=target,
        chat_template=template,
        drafter=drafter or choose(config, target, device, prefill_size),
        tokenizer=tokenizer,
        context_length=context_length,
        prefill_size=prefill_size,
        nccl_settings=tuple(nccl_settings().items()),
        hub_token=HubToken.needed_by(config),
        fingerprint="" if hollow else fingerprint(config, target.checkpoint, tokenizer, template),
    )
    if not hollow:
        tokenizer.small_files()  # So that this node knows the checkpoint when the Hub cannot be reached.
        target.check_files()
    return resolved


def fingerprint_of(config: EngineConfig) -> str:
    """That of the engine which these settings would start."""
    model = Checkpoint.locate(config.model, config.revision)
    tokenizer = Checkpoint.locate(config.tokenizer_path) if config.tokenizer_path else model
    return fingerprint(config, model, tokenizer, config.chat_template and _read_template(config.chat_template))


def _read_template(path: str) -> str:
    template = read_text(Path(path), "--chat-template")
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template)
    except jinja2.TemplateSyntaxError as error:
        if "generation" not in str(error):  # A tag that transformers adds.
            raise ConfigError(f"--chat-template {path} has an error on line {error.lineno}: {error}") from None
    return template
