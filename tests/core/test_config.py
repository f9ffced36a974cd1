import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from draftwood import ConfigError, EngineConfig, RequestError
from draftwood.core.config import find_setting
from draftwood.core.requests.sampling import SamplingParams
from draftwood.core.setting_types import parse_setting


def test_aliases_paths_and_letter_case_are_accepted():
    config = EngineConfig.from_keywords({"tp": 2, "model_path": Path("a/b"), "speculative_algorithm": "ngram"})
    assert (config.tp_size, config.model, config.speculative_algorithm) == (2, "a/b", "NGRAM")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp_sise": 2}, "Did you mean 'tp_size'"),
        ({"tp": 2, "tp_size": 3}, "set twice"),
        ({"tp_size": 0}, "--tp-size must be a whole number above 0, not 0"),
        ({"tp_size": "2"}, "whole number"),
        ({"tp_size": True}, "whole number"),
        ({"tp_size": 2, "executor": "local"}, "use --executor ray"),
        ({"dtype": "int8"}, "one of auto, bfloat16"),
        ({"watchdog_timeout": float("nan")}, "above 0"),
        ({"mem_fraction_static": 85}, "at most 1"),
        ({"max_total_tokens": 8}, "at least one page"),
        ({"speculative_disable_batch_threshold": -1}, "0 or more"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig.from_keywords(settings)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": -0.1},
        {"temperature": float("nan")},
        {"temperature": "0.5"},
        {"top_p": 1.1},
        {"top_k": -2},
        {"top_k": 1.5},
        {"min_p": 2},
        {"max_tokens": -2},
        {"max_tokens": True},
        {"min_tokens": 9, "max_tokens": 8},
        {"max_completion_tokens": 4, "max_tokens": 8},
        {"repetition_penalty": 0},
        {"frequency_penalty": 2.5},
        {"presence_penalty": -3},
        {"n": 0},
        {"seed": 2**64},
        {"stop_token_ids": [1] * 1025},
        {"stop_token_ids": [True]},
        {"cache_salt": 1},
        {"stop": 7},
        {"stop": ["x"] * 65},
        {"stop_token_ids": "12"},
        {"logit_bias": {"cat": 1}},
        {"logit_bias": {1: 101}},
        pytest.param({"logit_bias": {"9" * 5000: 1}}, id="endless key"),
        {"top_logprobs": 2},
        {"top_logprobs": 21, "logprobs": True},
        {"ignore_eos": "no"},
        {"guided_whitespace_pattern": " ?"},
    ],
    ids=str,
)
def test_a_bad_sampling_field_is_named(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        SamplingParams.from_fields(fields)


def test_importing_the_package_loads_neither_ray_nor_torch():
    code = "import sys, draftwood as d; print('torch' in sys.modules); d.Engine; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]


def test_text_is_parsed_and_a_boolean_is_no_number():
    def parsed(name, value):
        return getattr(EngineConfig(**{name: parse_setting(find_setting(name), value)}), name)

    assert [parsed("max_total_tokens", "1e6"), parsed("disable_radix_cache", " Yes"), parsed("tp_size", 2.0)] == [
        10**6,
        True,
        2,
    ]
    assert parsed("model", "/m\udce9") == "/m\udce9"
    for name, value in ("watchdog_timeout", True), ("tp_size", "2.5"), ("model", ""):
        with pytest.raises(ConfigError, match="must be"):
            parsed(name, value)


@pytest.mark.parametrize(
    ("given", "origins"),
    [
        (None, ()),
        ("[]", ()),
        ('["*"]', ("*",)),
        (" HTTP://LocalHost:3000/", ("http://localhost:3000",)),
        (
            ["https://a.example:443", '["https://a.example", "http://[::1]:81"]'],
            ("https://a.example", "http://[::1]:81"),
        ),
        (("app://obsidian.md",), ("app://obsidian.md",)),
    ],
)
def test_origins_are_kept_as_a_browser_sends_them(given, origins):
    assert EngineConfig(allowed_origins=given).origins == origins


@pytest.mark.parametrize(
    "given", ["", "localhost:3000", "http://a/chat", "https://*.a.example", "http://a:99999", "[*]", "null", [3], {}]
)
def test_what_is_no_origin_is_refused(given):
    with pytest.raises(ConfigError, match=r"--allowed-origins must be \* or origins such as"):
        EngineConfig(allowed_origins=given)


def test_template_defaults_come_as_json_or_a_mapping_and_leave_the_config_hashable():
    text = EngineConfig(default_chat_template_kwargs='{"b":[1], "a":false}', allowed_origins="*")
    mapping = EngineConfig(default_chat_template_kwargs={"a": False, "b": [1]}, allowed_origins=["*"])
    assert len({text, mapping, EngineConfig(**json.loads(json.dumps(asdict(text))))}) == 1
    assert (text.template_defaults, EngineConfig().template_defaults) == ({"a": False, "b": [1]}, {})


@pytest.mark.parametrize("given", ["", "{a: 1}", "[]", '{"a": NaN}', {"a": {1}}, {1: 2}])
def test_template_defaults_that_are_no_json_object_are_refused(given):
    with pytest.raises(ConfigError, match="--default-chat-template-kwargs must be a JSON object"):
        EngineConfig(default_chat_template_kwargs=given)
