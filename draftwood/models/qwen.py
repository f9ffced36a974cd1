"""Qwen2 and Qwen3: Llama with biased queries, keys and values, or with a norm on each query and key head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from draftwood.errors import ConfigError
from draftwood.models.llama import LlamaArchitecture, read_llama


def read_qwen2(config: Mapping[str, Any]) -> LlamaArchitecture:
    _refuse_sliding_window(config)
    return replace(read_llama(config), qkv_bias=True, out_bias=False, mlp_bias=False)


def read_qwen3(config: Mapping[str, Any]) -> LlamaArchitecture:
    _refuse_sliding_window(config)
    return replace(read_llama({"head_dim": 128, **config}), qk_norm=True, mlp_bias=False)


def _refuse_sliding_window(config: Mapping[str, Any]) -> None:
    if config.get("use_sliding_window"):
        raise ConfigError("Sliding-window attention is not supported; choose a model with use_sliding_window false.")
