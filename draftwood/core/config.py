"""Engine settings. Each field of `EngineConfig` is a command-line flag and a keyword of `Engine`."""

import difflib
import json
import logging
import re
import typing
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

import pydantic

from draftwood.core import vllm_settings
from draftwood.core.errors import ConfigError
from draftwood.core.foreign_settings import REASONS, is_harmless
from draftwood.core.setting_types import (
    Count,
    CountOrAuto,
    CountOrZero,
    Folders,
    JsonObject,
    Keys,
    LayerIds,
    Origins,
    Seconds,
    Share,
    Switch,
    Text,
    checked,
    flag,
    is_json,
    json_object,
    parse_setting,
)

logger = logging.getLogger("draftwood")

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
    tokenizer_path: Text | None = _setting(
        None, "Hub name or folder of the tokenizer, if not the model's.", aliases="tokenizer"
    )
    chat_template: Text | None = _setting(None, "A Jinja file that replaces the tokenizer's chat template.")
    default_chat_template_kwargs: JsonObject | None = _setting(
        None, "Variables of the chat template, as JSON. A request's own go first."
    )
    served_model_name: Text | None = _setting(None, "The model's name in responses.")
    trust_remote_code: Switch = _setting(False, "Let the tokenizer run code that came with the checkpoint.")
    load_format: str = _setting("auto", "`dummy` gives seeded random weights.", choices="auto dummy")

    tp_size: Count = _setting(1, "Verifier ranks.", aliases="tp tensor_parallel_size")
    dcp_size: CountOrAuto | None = _setting(
        None,
        "Ranks among which a latent cache is split: 1 or all. Default: auto, which splits if copies are too small.",
        aliases="dcp decode_context_parallel_size",
    )
    device: str = _setting("auto", "`auto` takes GPUs where there are some.", choices="auto cpu cuda")
    dtype: str = _setting(
        "auto",
        "Type of the weights. `auto` is the checkpoint's 16-bit type; `float32` is for exact comparisons.",
        choices="auto bfloat16 float16 float32",
    )
    quantization: str = _setting(
        "auto",
        "Round 16-bit weights as they load. `auto` keeps the checkpoint's own, and `fp8` is for GPUs.",
        choices="auto int8 int4 fp8",
    )
    kernel_backend: str = _setting(
        "auto",
        "`reference` is plain torch, `triton` takes none of vLLM's kernels, and `marlin` also tries Marlin on SM120.",
        choices="auto reference triton marlin",
    )
    disable_cuda_graph: Switch = _setting(False, "Launch each kernel by itself.", aliases="enforce_eager")
    cuda_graph_max_bs: Count | None = _setting(None, "Most requests in a step that runs as a graph. Default: all.")
    cpu_threads: Count | None = _setting(None, "Cores that the ranks divide and the drafter borrows. Default: all.")
    executor: str = _setting("ray", "`local` is one process, one rank and no Ray.", choices="ray local")
    ray_address: Text | None = _setting(None, "Cluster to join. Default: RAY_ADDRESS, else a private one.")
    name: Text | None = _setting(None, "By which --connect and `draftwood.connect` find the engine.")

    speculative_algorithm: str = _setting(
        "auto",
        "`auto` takes the draft model's type, else the model's MTP head, else a bundled drafter, else NGRAM.",
        aliases="spec_method",
        choices="auto NONE NGRAM STANDALONE EAGLE3 DFLASH DDTREE DSPARK MTP NEXTN EAGLE",
    )
    speculative_draft_model_path: Text | None = _setting(
        None, "Hub name or folder of the draft model.", aliases="spec_model"
    )
    speculative_num_draft_tokens: Count | None = _setting(None, "Largest tree, root included.")
    speculative_num_steps: Count | None = _setting(None, "Greatest depth of a tree.", aliases="spec_tokens")
    speculative_eagle_topk: Count | None = _setting(None, "Branches that the drafter follows at each depth.")
    speculative_disable_batch_threshold: CountOrZero | None = _setting(
        None, "No drafts while more requests than this decode."
    )
    speculative_fixed_budget: Switch = _setting(False, "Always verify the largest tree, for measurements and tests.")
    speculative_target_layer_ids: LayerIds | None = _setting(
        None, "The layers whose outputs the drafter reads, from 0, as in 1,15,28. Default: from its config."
    )
    speculative_answer_scope: str = _setting(
        "auto",
        "Who drafts from whose earlier answers. `auto` is `salt` in a server, and otherwise `key`.",
        choices="auto key salt none",
    )
    speculative_learn: Text | None = _setting(
        None,
        "A folder in which to keep a drafter that trains on this engine's traffic while it is idle. Default: none.",
    )
    speculative_allowed_dirs: Folders | None = _setting(
        None, "A folder whose drafters POST /speculation may load. Repeat it for several. Default: none."
    )
    disable_ngram_merge: Switch = _setting(False, "Keep n-gram matches and predictions out of a draft model's trees.")
    disable_light_drafter: Switch = _setting(False, "Keep a draft model's whole head, and its weights as stored.")
    disable_shared_noise: Switch = _setting(False, "Rank drafts without the target's sampling noise, for measurements.")

    grammar_backend: str = _setting(
        "auto",
        "`auto` is our own matcher for JSON and tools, and otherwise XGrammar or llguidance.",
        aliases="guided_decoding_backend",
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

    context_length: Count | None = _setting(
        None, "Most tokens in a prompt plus its answer. Default: the model's.", aliases="max_model_len"
    )
    kv_cache_dtype: str = _setting("auto", "`fp8_e4m3` halves the cache, and rounds more.", choices="auto fp8_e4m3")
    max_total_tokens: _CacheSize | None = _setting(None, "Size of the cache in tokens. Default: from free memory.")
    mem_fraction_static: Share | None = _setting(None, "Most of a device's memory for weights and cache, as a share.")
    gpu_memory_utilization: Share | None = _setting(
        None, "Most of a GPU's memory for weights, cache and the work of a step, as a share."
    )
    max_running_requests: Count = _setting(128, "Most requests in a batch.", aliases="max_num_seqs")
    max_queued_requests: Count | None = _setting(None, "Most requests waiting; further ones are refused.")
    chunked_prefill_size: Count | None = _setting(
        None, "Most prompt tokens in a step. Default: 256 (CPU), 4096 (GPU).", aliases="max_num_batched_tokens"
    )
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
    otlp_traces_endpoint: Text | None = _setting(None, "Where a server sends OpenTelemetry spans of its requests.")
    log_level: str = _setting("info", "Least severe message shown.", choices="debug info warning error")

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, checked(setting, getattr(self, setting.name)))
        if self.executor == "local" and self.tp_size > 1:
            raise ConfigError(f"--executor local runs one rank, not {self.tp_size}; use --executor ray or --tp-size 1.")
        if (self.dcp_size or 1) > self.tp_size:
            raise ConfigError(f"--dcp-size {self.dcp_size} is more than the {self.tp_size} of --tp-size; use auto.")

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
    def from_keywords(settings: dict[str, Any], *, as_text: bool = False) -> "EngineConfig":
        """Like the constructor, but it takes SGLang's and vLLM's spellings and explains an unknown one."""
        given = GivenSettings(as_text=as_text)
        for key, value in settings.items():
            given.add(key, value)
        given.warn()
        return EngineConfig(**vllm_settings.of_one_engine(given.values))


@dataclass(frozen=True)
class _Borrowed:
    """Settings that are checked like ours, and then restated by ours."""

    enable_prefix_caching: Switch = _setting(True, "The opposite of disable_radix_cache.")
    enable_expert_parallel: Switch = _setting(False, "Data-parallel ranks hold one model between them.")
    data_parallel_size: Count = _setting(1, "Engines, or a factor of tp_size.", aliases="dp dp_size")


SETTINGS = {
    name: setting
    for setting in (*fields(EngineConfig), *fields(_Borrowed))
    for name in (setting.name, *setting.metadata["aliases"])
}
_SHORT_FORMS = {  # SGLang takes any start of a flag, and its users' lines have these.
    "speculative_algo": "speculative_algorithm",
    "speculative_draft_model": "speculative_draft_model_path",
    "mem_frac": "mem_fraction_static",
    "mem_fraction": "mem_fraction_static",
    "context_len": "context_length",
    "disable_radix": "disable_radix_cache",
}


def setting_name(key: str) -> str:
    """A key or a flag as a keyword. What follows a dot is a key within the setting's value."""
    name = key.partition(".")[0].strip().lstrip("-").replace("-", "_").lower()
    return _SHORT_FORMS.get(name, name)


def find_setting(key: str) -> Field[Any]:
    """By its name or an alias, also spelt as a flag."""
    if (name := setting_name(key)) in REASONS:
        raise ConfigError(f"{key} is not supported. {REASONS[name]}")
    if name not in SETTINGS:
        raise ConfigError(f"There is no setting {key!r}.{did_you_mean(name, [*SETTINGS, *vllm_settings.OBJECTS])}")
    return SETTINGS[name]


class GivenSettings:
    """Gathers settings in any runtime's spelling, and keeps them in ours. Errors use the spelling that was given."""

    def __init__(self, *, as_text: bool = False, last_wins: bool = False) -> None:
        self.values: dict[str, Any] = {}  # `vllm_settings.split_replicas` makes them the fields of a config.
        self._ignored: list[str] = []
        self._as_text, self._last_wins = as_text, last_wins

    @staticmethod
    def takes(key: str, value: Any) -> bool:
        name, value = _affirmed(key, value)
        return name in SETTINGS or name in vllm_settings.OBJECTS or is_harmless(name, value)

    def add(self, key: str, value: Any) -> None:
        spelling, (name, value) = flag(setting_name(key)), _affirmed(key, value)
        _, dot, inner = key.partition(".")
        if is_harmless(name, value):
            self._ignored.append(spelling)
            if name in SETTINGS:  # The value restates our default, and so overrides a config file's.
                self._set(SETTINGS[name], SETTINGS[name].default, key, spelling)
        elif name in vllm_settings.OBJECTS:
            self._add_object(name, {inner: value} if dot else value)
        elif not dot:
            self._set(find_setting(key if name not in SETTINGS else name), value, key, spelling)
        elif is_json(setting := find_setting(key)):
            others = json.loads(self.values.get(setting.name) or "{}")
            self.values[setting.name] = checked(setting, others | {inner: value})
        else:
            raise ConfigError(f"{spelling} takes one value, and has no key {inner!r}.")

    def warn(self) -> None:
        is_idle = self.values.get("enable_expert_parallel") and self.values.get("data_parallel_size", 1) == 1
        if names := ", ".join(dict.fromkeys(self._ignored + ["--enable-expert-parallel"] * bool(is_idle))):
            logger.warning(f"These flags have no effect in Draftwood, which goes on without: {names}.")

    def _add_object(self, name: str, given: Any) -> None:
        try:
            entries = {} if given is None else json_object(given)
        except ValueError:
            raise ConfigError(f'{flag(name)} must be a JSON object, as in {{"key": "value"}}, not {given!r}.') from None
        known = vllm_settings.OBJECTS[name]
        for key, value in entries.items():
            if key not in known and value is not False:
                raise ConfigError(f"In {flag(name)}, the key {key!r} is not supported.{did_you_mean(key, known, 0.8)}")
            vllm_settings.require_lossless(key, value)
            if (ours := known.get(key)) is None:
                self._ignored.append(f"{flag(name)}.{key}")
            elif value is not None:
                self._set(SETTINGS[ours], value, f"{name}.{key}", f"{flag(name)}.{key}")

    def _set(self, setting: Field[Any], value: Any, key: str, spelling: str) -> None:
        name = setting.name
        if name == "served_model_name" and isinstance(value, list | tuple) and value:
            value, *others = value  # A request may name any model, so only the name in responses matters.
            self._ignored += [f"{spelling} {other}" for other in others]
        if self._as_text and (value := parse_setting(setting, value)) is None:
            value = setting.default
        value = checked(setting, vllm_settings.our_value(name, value), spelling)
        if name == "enable_prefix_caching":
            name, value = "disable_radix_cache", not value
        if name in self.values and not self._last_wins:
            raise ConfigError(f"{name} is set twice, the second time as {key!r}; keep one.")
        self.values[name] = value


def _affirmed(key: str, value: Any) -> tuple[str, Any]:
    """vLLM turns any switch off with no- before its name."""
    if (name := setting_name(key)).startswith("no_") and str(value).lower() in ("true", "false"):
        return name.removeprefix("no_"), str(value).lower() == "false"
    return name, value
