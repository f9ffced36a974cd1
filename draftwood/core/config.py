"""Engine settings. Each field of `EngineConfig` is a command-line flag and a keyword of `Engine`."""

import difflib
import json
import re
import typing
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

import pydantic

from draftwood.core.errors import ConfigError
from draftwood.core.setting_types import (
    Count,
    CountOrZero,
    JsonObject,
    Keys,
    LayerIds,
    Origins,
    Seconds,
    Share,
    Switch,
    Text,
    checked,
)

PAGE_SIZE = 16  # Tokens in a cache page: the smallest that flash-attention accepts, and one AVX-512 vector.

_CacheSize = typing.Annotated[int, pydantic.Field(ge=PAGE_SIZE), f"at least one page, {PAGE_SIZE}"]


def _setting(default: Any, text: str, *, aliases: str = "", choices: str = "", **options: Any) -> Any:
    return field(
        default=default, metadata={"help": text, "aliases": aliases.split(), "choices": choices.split()}, **options
    )


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


def mask_words(vocab_size: int) -> int:
    """Of 32 bits, with room for one token past the vocabulary."""
    return vocab_size // 32 + 1


def did_you_mean(name: str, known: typing.Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Everything that decides how an engine starts. Invalid values raise `ConfigError`."""

    model: Text = _setting("HuggingFaceTB/SmolLM2-360M-Instruct", "Hub name or folder.", aliases="model_path")
    revision: Text | None = _setting(None, "Branch, tag or commit of the model on the Hub.")
    tokenizer_path: Text | None = _setting(None, "Hub name or folder of the tokenizer, if not the model's.")
    chat_template: Text | None = _setting(None, "A Jinja file that replaces the tokenizer's chat template.")
    default_chat_template_kwargs: JsonObject | None = _setting(
        None, "Variables of the chat template, as JSON. A request's own go first."
    )
    served_model_name: Text | None = _setting(None, "The model's name in responses.")
    trust_remote_code: Switch = _setting(False, "Let the tokenizer run code that came with the checkpoint.")
    load_format: str = _setting("auto", "`dummy` gives seeded random weights.", choices="auto dummy")

    tp_size: Count = _setting(1, "Verifier ranks.", aliases="tp tensor_parallel_size")
    device: str = _setting("auto", "`auto` takes GPUs where there are some.", choices="auto cpu cuda")
    dtype: str = _setting(
        "auto",
        "Type of the weights. `auto` is the checkpoint's 16-bit type; `float32` is for exact comparisons.",
        choices="auto bfloat16 float16 float32",
    )
    kernel_backend: str = _setting(
        "auto",
        "`reference` is plain torch, `triton` takes none of vLLM's kernels, and `marlin` also tries Marlin on SM120.",
        choices="auto reference triton marlin",
    )
    disable_cuda_graph: Switch = _setting(False, "Launch each kernel by itself.")
    cuda_graph_max_bs: Count | None = _setting(None, "Most requests in a step that runs as a graph. Default: all.")
    cpu_threads: Count | None = _setting(None, "Cores that the ranks divide and the drafter borrows. Default: all.")
    executor: str = _setting("ray", "`local` is one process, one rank and no Ray.", choices="ray local")
    ray_address: Text | None = _setting(None, "Cluster to join. Default: RAY_ADDRESS, else a private one.")
    name: Text | None = _setting(None, "By which --connect and `draftwood.connect` find the engine.")

    speculative_algorithm: str = _setting(
        "auto",
        "`auto` takes the draft model's type, else the model's MTP head, else a bundled drafter, else NGRAM.",
        choices="auto NONE NGRAM STANDALONE EAGLE3 DFLASH DDTREE MTP NEXTN EAGLE",
    )
    speculative_draft_model_path: Text | None = _setting(None, "Hub name or folder of the draft model.")
    speculative_num_draft_tokens: Count | None = _setting(None, "Largest tree, root included.")
    speculative_num_steps: Count | None = _setting(None, "Greatest depth of a tree.")
    speculative_eagle_topk: Count | None = _setting(None, "Branches that the drafter follows at each depth.")
    speculative_disable_batch_threshold: CountOrZero | None = _setting(
        None, "No drafts while more requests than this decode."
    )
    speculative_fixed_budget: Switch = _setting(False, "Always verify the largest tree, for measurements and tests.")
    speculative_target_layer_ids: LayerIds | None = _setting(
        None, "The layers whose outputs the drafter reads, from 0, as in 1,15,28. Default: from its config."
    )
    disable_ngram_merge: Switch = _setting(False, "Keep n-gram matches out of a draft model's trees.")
    disable_light_drafter: Switch = _setting(False, "Keep a draft model's whole head, and its weights as stored.")
    disable_shared_noise: Switch = _setting(False, "Rank drafts without the target's sampling noise, for measurements.")

    grammar_backend: str = _setting(
        "auto",
        "`auto` is our own matcher for JSON and tools, and otherwise XGrammar or llguidance.",
        choices="auto xgrammar llguidance outlines none",
    )
    grammar_timeout: Seconds = _setting(30.0, "Seconds after which a constraint that is still compiling is refused.")
    disable_jump_forward: Switch = _setting(False, "Keep the text that a grammar forces out of the trees.")
    disable_grammar_pruning: Switch = _setting(False, "Verify even drafts that a grammar forbids, for measurements.")
    reasoning_parser: str = _setting(
        "auto",
        "How thinking is told from the answer. `auto` is `qwen3` for a tokenizer with <think> and </think>.",
        choices="auto none qwen3 deepseek-r1 kimi_k2",
    )
    tool_call_parser: str = _setting(
        "auto",
        "How the model writes tool calls. `auto` is the chat template's way, else `hermes`, as `qwen` is too.",
        choices="auto hermes qwen qwen3_coder kimi_k2 llama3 llama3_json deepseekv31 deepseek_v31",
    )

    context_length: Count | None = _setting(None, "Most tokens in a prompt plus its answer. Default: the model's.")
    kv_cache_dtype: str = _setting("auto", "`fp8_e4m3` halves the cache, and rounds more.", choices="auto fp8_e4m3")
    max_total_tokens: _CacheSize | None = _setting(None, "Size of the cache in tokens. Default: from free memory.")
    mem_fraction_static: Share | None = _setting(None, "Most of a device's memory for weights and cache, as a share.")
    max_running_requests: Count = _setting(128, "Most requests in a batch.")
    max_queued_requests: Count | None = _setting(None, "Most requests waiting; further ones are refused.")
    chunked_prefill_size: Count | None = _setting(None, "Most prompt tokens in a step. Default: 256 (CPU), 4096 (GPU).")
    disable_radix_cache: Switch = _setting(False, "Never reuse a prefix.")
    watchdog_timeout: Seconds = _setting(300.0, "Seconds after which a step counts as hung.")
    max_restarts: CountOrZero = _setting(5, "Restarts in a row after which the ranks, or the drafter, are given up.")
    trace_file: Text | None = _setting(None, "Write every process's steps here, as a Chrome trace.")
    api_key: Keys | None = _setting(
        None,
        "A key that HTTP clients must send. Repeat it for several. Default: DRAFTWOOD_API_KEY, VLLM_API_KEY.",
        repr=False,
    )
    allowed_origins: Origins | None = _setting(
        None, "An origin whose web pages may call the server, or * for all. Repeat it for several. Default: none."
    )
    log_level: str = _setting("info", "Least severe message shown.", choices="debug info warning error")

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, checked(setting, getattr(self, setting.name)))
        if self.executor == "local" and self.tp_size > 1:
            raise ConfigError(f"--executor local runs one rank, not {self.tp_size}; use --executor ray or --tp-size 1.")

    @property
    def taps(self) -> tuple[int, ...] | None:
        """`speculative_target_layer_ids` as taps: a layer's output is the stream that enters the next."""
        if (ids := self.speculative_target_layer_ids) is None:
            return None
        return tuple(int(layer) + 1 for layer in re.findall(r"-?\d+", ids))

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype == "fp8_e4m3"

    @property
    def api_keys(self) -> tuple[str, ...]:
        return (self.api_key,) if isinstance(self.api_key, str) else self.api_key or ()

    @property
    def origins(self) -> tuple[str, ...]:
        return self.allowed_origins or ()

    @property
    def template_defaults(self) -> dict[str, Any]:
        return json.loads(self.default_chat_template_kwargs or "{}")

    def without_secrets(self) -> "EngineConfig":
        return replace(self, api_key=None)

    @staticmethod
    def from_keywords(settings: dict[str, Any]) -> "EngineConfig":
        """Like the constructor, but it takes each setting's other spellings and explains an unknown one."""
        values: dict[str, Any] = {}
        for key, value in settings.items():
            if (name := find_setting(key).name) in values:
                raise ConfigError(f"{name} is set twice, the second time as {key!r}; keep one.")
            values[name] = value
        return EngineConfig(**values)


def find_setting(key: str) -> Field[Any]:
    """By its name or an alias, also spelt as a flag."""
    settings = {name: f for f in fields(EngineConfig) for name in (f.name, *f.metadata["aliases"])}
    if (name := key.strip().lstrip("-").replace("-", "_").lower()) not in settings:
        raise ConfigError(f"There is no setting {key!r}.{did_you_mean(name, settings)}")
    return settings[name]
