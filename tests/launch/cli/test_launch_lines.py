"""Launch lines that were written for vLLM and SGLang, and `--help`."""

import re
import shlex
import sys
from dataclasses import fields

import pytest

from draftwood import ConfigError, EngineConfig
from draftwood.core.config import SETTINGS
from draftwood.core.foreign_settings import REASONS, WITHOUT_EFFECT
from draftwood.core.setting_types import flag
from draftwood.launch.cli.flags import engine_settings
from draftwood.launch.cli.main import parse
from draftwood.launch.cli.serve import engines
from tests.support.servers import Server, free_port, running

KIMI = {"trust_remote_code": True, "tool_call_parser": "kimi_k2", "reasoning_parser": "kimi_k2"}
# The first four are from vllm-project/recipes, and the last from local-inference-lab/rtx6kpro.
PUBLISHED = {
    """nvidia/Kimi-K2.5-NVFP4 -tp 4 --mm-encoder-tp-mode data --compilation_config.pass_config.fuse_allreduce_rms true
    --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --enable-auto-tool-choice --trust-remote-code""": (
        KIMI | {"tp_size": 4}
    ),
    """nvidia/Kimi-K2.6-NVFP4 --tensor-parallel-size 4 --trust-remote-code --kv-cache-dtype fp8 --block-size 64
    --gpu-memory-utilization 0.90 --attention-backend TOKENSPEED_MLA
    --attention-config '{"use_prefill_query_quantization":true}'
    --compilation-config '{"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["all"]}'
    --max-cudagraph-capture-size 2048
    --speculative-config '{"method":"eagle3","model":"lightseekorg/kimi-k2.6-eagle3-mla","num_speculative_tokens":4}'
    """: {
        "tp_size": 4,
        "trust_remote_code": True,
        "kv_cache_dtype": "fp8_e4m3",
        "gpu_memory_utilization": 0.9,
        "speculative_algorithm": "EAGLE3",
        "speculative_draft_model_path": "lightseekorg/kimi-k2.6-eagle3-mla",
        "speculative_num_steps": 4,
    },
    """Qwen/Qwen3.5-397B-A17B-FP8 -dp 8 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm
    --reasoning-parser qwen3 --enable-prefix-caching""": {"tp_size": 8, "reasoning_parser": "qwen3"},
    """Qwen/Qwen3.5-397B-A17B-FP8 --tensor-parallel-size 8
    --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}' --reasoning-parser qwen3""": {
        "tp_size": 8,
        "speculative_algorithm": "MTP",
        "speculative_num_steps": 1,
        "reasoning_parser": "qwen3",
    },
    """moonshotai/Kimi-K2.6 --served-model-name Kimi-K2.6 --trust-remote-code --host 0.0.0.0 --port 5002
    --tensor-parallel-size 8 --pipeline-parallel-size 1 --decode-context-parallel-size 8 --enable-chunked-prefill
    --enable-prefix-caching --load-format fastsafetensors --async-scheduling --gpu-memory-utilization 0.94
    --max-model-len 150000 --max-num-batched-tokens 4096 --max-num-seqs 256 --mm-processor-cache-gb 0
    --mm-encoder-tp-mode weights --language-model-only --attention-backend TRITON_MLA --kv-cache-dtype fp8
    --tool-call-parser kimi_k2 --enable-auto-tool-choice --reasoning-parser kimi_k2
    --speculative-config '{"model":"lightseekorg/kimi-k2.5-eagle3-mla","method":"eagle3","num_speculative_tokens":3,
    "draft_attention_backend":"TRITON_MLA","draft_kv_cache_dtype":"fp8","rejection_sample_method":"probabilistic"}'
    """: {
        **KIMI,
        "served_model_name": "Kimi-K2.6",
        "dcp_size": 8,
        "tp_size": 8,
        "gpu_memory_utilization": 0.94,
        "context_length": 150000,
        "chunked_prefill_size": 4096,
        "max_running_requests": 256,
        "kv_cache_dtype": "fp8_e4m3",
        "speculative_algorithm": "EAGLE3",
        "speculative_draft_model_path": "lightseekorg/kimi-k2.5-eagle3-mla",
        "speculative_num_steps": 3,
    },
}


def served(line):
    return engines(parse(["serve", *shlex.split(line)]))


@pytest.mark.parametrize("line", PUBLISHED, ids=lambda line: line.split()[0])
def test_published_lines(line):
    assert served(line) == (EngineConfig(model=line.split()[0], **PUBLISHED[line]), None)


@pytest.mark.parametrize(
    ("line", "keywords", "ours"),
    [
        ("--max-model-len 128k", {"max_model_len": "128k"}, {"context_length": 128000}),
        ("--max_model_len=128K", {"max_model_len": "128K"}, {"context_length": 131072}),
        ("--max-model-len 9 --max-model-len -1", {"max_model_len": -1}, {}),
        ("--max-model-len auto", {"max_model_len": "auto"}, {}),
        ("--max-num-batched-tokens 32.3k", {"max_num_batched_tokens": "32.3k"}, {"chunked_prefill_size": 32300}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}, {"disable_radix_cache": True}),
        ("--no_enable_prefix_caching", {"no_enable_prefix_caching": True}, {"disable_radix_cache": True}),
        ("--enforce-eager -O0 -cc.mode=0", {"enforce_eager": True, "block_size": 1}, {"disable_cuda_graph": True}),
        ("--no-enforce-eager --no-enable-lora --seed 0", {"enable_lora": False, "seed": 0}, {}),
        ("--served-model-name a b -tp=1", {"served_model_name": ["a", "b"]}, {"served_model_name": "a"}),
        ("--api-key a b --api-key c", {"api_key": ["a", "b", "c"]}, {"api_key": ("a", "b", "c")}),
        ("--allowed-origins '[\"*\"]'", {"allowed_origins": ["*"]}, {"allowed_origins": "*"}),
        (
            "--speculative-config.method qwen3_next_mtp -sc.num_speculative_tokens=2",
            {"speculative_config": {"method": "qwen3_next_mtp", "num_speculative_tokens": 2}},
            {"speculative_algorithm": "MTP", "speculative_num_steps": 2},
        ),
        (
            "--structured-outputs-config.backend guidance",
            {"guided_decoding_backend": "guidance"},
            {"grammar_backend": "llguidance"},
        ),
        (
            "--default-chat-template-kwargs.enable_thinking False --default-chat-template-kwargs.name=x",
            {"default_chat_template_kwargs": {"enable_thinking": False, "name": "x"}},
            {"default_chat_template_kwargs": '{"enable_thinking": false, "name": "x"}'},
        ),
        (
            "-tp 2 -dp 4 -ep --max-num-seqs 8",
            {"tensor_parallel_size": 2, "data_parallel_size": 4, "enable_expert_parallel": True, "max_num_seqs": 8},
            {"tp_size": 8, "max_running_requests": 32},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_spelling_is_a_flag_and_a_keyword(line, keywords, ours):
    expected = EngineConfig(model="m", **ours)
    assert served(f"m {line}") == (expected, None)
    assert EngineConfig.from_keywords({"model": "m", **keywords}) == expected


def test_data_parallel_ranks_that_share_nothing_are_replicas():
    assert served("m -dp 2 -tp 4") == (EngineConfig(model="m", tp_size=4), 2)
    with pytest.raises(ConfigError, match="--num-replicas 2"):
        EngineConfig.from_keywords({"dp_size": 2})


def test_a_model_that_comes_last_is_taken_for_no_key_or_name():
    for name in "api_key", "served_model_name":
        config, _ = served(f"{flag(name)} a m")
        assert config.model == "m" and getattr(config, name) in ("a", ("a",))


def test_a_flag_that_restates_a_default_overrides_the_file(tmp_path):
    (path := tmp_path / "c.yaml").write_text("context_length: 9\nkv_cache_dtype: fp8\ndisable_radix_cache: true")
    flags = "--max-model-len auto --kv-cache-dtype bfloat16 --enable-prefix-caching"
    assert served(f"--config {path} {flags}") == (EngineConfig(), None)


def test_flags_without_effect_are_taken_out_with_their_values(caplog):
    line = (
        "generate --enable-metrics Hi --mem-frac=0.8 --cuda-graph-bs 1 2 --tp_size 2 --page-size=64 -pp 1 -ep --seed 3"
    )
    arguments = parse(line.split())
    assert (arguments.prompt, arguments.seed) == ("Hi", 3)
    assert engine_settings(arguments) == {"mem_fraction_static": 0.8, "tp_size": 2}
    ignored = "--enable-metrics, --cuda-graph-bs, --page-size, --pipeline-parallel-size, --enable-expert-parallel."
    assert caplog.messages == [f"These flags have no effect in Draftwood, which goes on without: {ignored}"]
    assert parse(["generate", "--enforce-eager", "--", "--text"]).prompt == "--text"


def test_no_setting_is_both_ours_and_ignored_or_refused():
    names = [*SETTINGS, *WITHOUT_EFFECT, *REASONS]
    assert len(names) == len(set(names))


def test_flags_that_we_lack_are_refused_together_with_their_reasons(draftwood):
    flags = "--enable-lora --lora-modules a=b c=d --page-size 1 -pp 2 --root-path k --hf-token secret"
    status, _, errors = draftwood("serve", *flags.split())
    assert status == 2 and errors.count("\n") == 1 and "secret" not in errors
    assert "--enable-lora, --lora-modules, --pipeline-parallel-size, --root-path, --hf-token." in errors
    assert errors.count("no LoRA") == 1 and "http_options" in errors and "HF_TOKEN" in errors


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--kernal-backend reference", "Did you mean '--kernel-backend'"),
        ("--disable-cuda-graphs", "'--disable-cuda-graph'"),
        ("--atention-backend triton", "--attention-backend"),
        ("--max-model-length 9", "--max-model-len'"),
        ("--enable-deterministic-inference", "not batch-invariant"),
        ("--hf-overrides.rope_theta 1", "edit config.json"),
        ("--generation-config vllm", "generation_config.json"),
        ("--kv-cache-dtype fp8_e5m2", "one of auto, fp8_e4m3"),
        ("--max-model-len 12q", "--max-model-len must be a whole number"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization must be a share"),
        ("--api-key --port 1", "--api-key needs a value"),
        ("--max-num-seqs.a 1", "has no key 'a'"),
        ("-sc {method:mtp}", "--speculative-config must be a JSON object"),
        ("-sc.method medusa", "--speculative-config.method must be one of"),
        ("-sc.num_speculative_token 2", "Did you mean 'num_speculative_tokens'"),
        ("-sc.rejection_sample_method synthetic", "tokens that the model would not write"),
        ("--structured-outputs-config.enable_in_reasoning true", "'enable_in_reasoning' is not supported"),
        ("--model other", "The model is given twice"),
    ],
)
def test_a_typo_or_a_promise_that_we_cannot_keep_is_refused(line, message):
    with pytest.raises(ConfigError, match=message):
        served(f"m {line}")


def test_help_has_every_setting_with_those_for_measurement_last(capsys):
    with pytest.raises(SystemExit):
        parse(["serve", "--help"])
    text = capsys.readouterr().out
    assert {flag(setting.name) for setting in fields(EngineConfig)} <= set(re.findall(r"^  (--[\w-]+)", text, re.M))
    assert re.findall(r"^(\w.*):$", text, re.M)[-1] == "measurement and debugging"
    assert text.index("--api-key") < text.index("measurement and debugging") < text.index("--disable-shared-noise")


def test_a_vllm_line_starts_a_server(tiny_chat, tmp_path):
    port, log = free_port(), tmp_path / "log"
    line = f"""{tiny_chat} --port {port} --served-model-name first second --api-key a b -tp 1 --max-model-len 0.2k
        --max-num-seqs 4 --enable-auto-tool-choice --tool-call-parser hermes --no-enable-prefix-caching
        --speculative-config '{{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}}'
        --executor local --device cpu"""
    with running([sys.executable, "-m", "draftwood", "serve", *shlex.split(line)], log, "Serving first"):
        server = Server(port, "b")
        answer = server.json("/v1/completions", {"model": "second", "prompt": "Hi", "max_tokens": 2})
        assert (answer["model"], server.stats()["context_length"]) == ("first", 200)
    assert "with NGRAM drafts" in log.read_text() and "--speculative-config.prompt_lookup_max" in log.read_text()
