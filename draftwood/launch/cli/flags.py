"""The fields of `EngineConfig` as command-line flags."""

import argparse
import math
import os
from pathlib import Path
from typing import Any

from draftwood.core.config import SETTINGS, EngineConfig
from draftwood.core.errors import ConfigError
from draftwood.core.files import read_text
from draftwood.core.setting_types import flag, is_json, value_type
from draftwood.core.vllm_settings import of_one_engine

_GROUPS = {
    "model": "model revision tokenizer_path trust_remote_code dtype quantization",
    "devices": "tp_size dcp_size device cpu_threads executor ray_address name",
    "memory and batching": """context_length kv_cache_dtype max_total_tokens mem_fraction_static gpu_memory_utilization
        max_running_requests max_queued_requests chunked_prefill_size cuda_graph_max_bs disable_radix_cache""",
    "drafting": """speculative_algorithm speculative_draft_model_path speculative_num_draft_tokens speculative_num_steps
        speculative_eagle_topk speculative_disable_batch_threshold speculative_target_layer_ids
        speculative_answer_scope speculative_learn""",
    "chat, tools and constraints": """chat_template default_chat_template_kwargs reasoning_parser tool_call_parser
        grammar_backend grammar_timeout""",
    "serving": """served_model_name api_key allowed_origins speculative_allowed_dirs watchdog_timeout max_restarts
        otlp_traces_endpoint log_level""",
    "measurement and debugging": """trace_file load_format kernel_backend disable_cuda_graph speculative_fixed_budget
        disable_light_drafter disable_ngram_merge disable_shared_noise disable_jump_forward disable_grammar_pruning""",
}
_PASTED_LINES = (
    "The flags of a vLLM or SGLang launch line work as they are, such as --speculative-config, "
    "--no-enable-prefix-caching and -tp. Those that only tune that runtime are ignored, with a note."
)


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    text = "A Ray Serve config such as ray_config.yaml, or a YAML mapping of settings. Flags override it."
    parser.add_argument("--config", type=Path, dest="config_path", metavar="FILE", help=text)


def describe_settings(parser: argparse.ArgumentParser) -> None:
    """For --help alone: `sift` reads these flags, since argparse knows neither dotted keys nor foreign flags."""
    parser.usage = f"{parser.format_usage().removeprefix('usage: ').rstrip()} [settings]"
    parser.add_argument_group("engine settings", _PASTED_LINES)
    for title, names in _GROUPS.items():
        group = parser.add_argument_group(title)
        for setting in map(SETTINGS.__getitem__, names.split()):
            spellings = [flag(name) for name in (setting.name, *setting.metadata["aliases"])]
            kind, text = value_type(setting), setting.metadata["help"]
            if kind is bool:
                group.add_argument(*spellings, action="store_true", default=argparse.SUPPRESS, help=text)
                continue
            text += f" One of {', '.join(choices)}." if (choices := setting.metadata["choices"]) else ""
            text += "" if setting.default is None else f" Default: {setting.default}."
            metavar = "NAME" if choices else "JSON" if is_json(setting) else "TEXT" if kind is str else "N"
            group.add_argument(*spellings, default=argparse.SUPPRESS, metavar=metavar, help=text)


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given, once they are known to be valid."""
    EngineConfig(**(settings := of_one_engine(arguments.config.settings | arguments.settings)))
    if getattr(arguments, "connect", None) and (idle := sorted(settings.keys() - {"ray_address", "log_level"})):
        raise ConfigError(f"With --connect the engine is running already; drop {', '.join(map(flag, idle))}.")
    return settings


def add_connect_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--connect", metavar="NAME", help="Use the running engine with this --name.")


def add_constraint_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("constraint").add_mutually_exclusive_group()
    group.add_argument("--json-schema", metavar="JSON|FILE", help="The answer fits this JSON schema.")
    group.add_argument("--regex", metavar="PATTERN", help="The whole answer matches this regular expression.")
    group.add_argument("--ebnf", metavar="TEXT|FILE", help="The answer follows this grammar, from its rule root.")


def constraint_fields(arguments: argparse.Namespace) -> dict[str, str]:
    if arguments.regex is not None:
        return {"regex": arguments.regex}
    for name, mark in ("json_schema", "{"), ("ebnf", "::="):
        if (given := getattr(arguments, name)) is not None:
            is_text = mark in given and not os.path.isfile(given)
            return {name: given if is_text else read_text(Path(given), flag(name))}
    return {}


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def amount(text: str) -> float:
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def add_prompt_flags(parser: argparse.ArgumentParser, *, required: bool, temperature: float) -> None:
    """For the commands that record the target's answers."""
    add = parser.add_argument
    add("--prompts", type=Path, required=required, metavar="FILE", help="A batch file, or JSON lines with turns.")
    add("--max-prompt-chars", type=positive, metavar="N", help="Keep only prompts shorter than this.")
    add("--max-tokens", type=positive, default=128, metavar="N", help="Of each answer. Default: 128.")
    text = f"For lines that set none. Default: {temperature}."
    add("--temperature", type=amount, default=temperature, metavar="T", help=text)
