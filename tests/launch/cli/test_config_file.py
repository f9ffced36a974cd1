"""`--config` and the builder's arguments."""

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from draftwood import ConfigError, EngineConfig
from draftwood.launch.cli.config_file import read_config
from draftwood.launch.serve import build_app
from draftwood.launch.serve.deployment import read_arguments
from tests.support.servers import ROOT

CLEAN = (ROOT / "examples/cpu.yaml").read_text()
SETTINGS = {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "device": "cpu", "tp_size": 2, "max_running_requests": 64}


@pytest.fixture
def read(tmp_path):
    def run(content):
        (path := tmp_path / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(path)

    return run


@pytest.mark.parametrize(
    "name", ["ray_config.yaml", *(f"examples/{name}.yaml" for name in ("kimi_ddtree", "kimi_eagle3", "cpu"))]
)
def test_our_configs_are_valid_for_serve_and_mean_the_same_to_both_readers(name):
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load((ROOT / name).read_text())).applications
    config = EngineConfig(**read_config(ROOT / name).settings)
    assert read_arguments(application.args) == config
    deployment = build_app(application.args)._bound_deployment
    bundles = deployment._replica_config.placement_group_bundles
    assert [bundle.get("GPU", 0) for bundle in bundles] == ([1] * config.tp_size if config.device == "cuda" else [0])
    assert deployment.max_ongoing_requests > 9 * config.max_running_requests
    assert deployment._deployment_config.graceful_shutdown_timeout_s == config.watchdog_timeout


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n\r\n").strip(),
        CLEAN.replace("tp_size: 2", "tp-size: '2'  # Größe 日本"),
        CLEAN.replace("tp_size: 2", "<<: {tensor_parallel_size: 2.0}\n      revision:"),
        yaml.safe_dump(SETTINGS | {"port": 30000}),
    ],
    ids=["bom", "utf-16", "utf-16-be", "crlf", "dashes", "merge", "flat"],
)
def test_files_as_people_save_them(read, content):
    found = read(content)
    assert (found.settings, found.serve["http_options"]["port"]) == (SETTINGS, 30000)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tp_size", "tp_sise", "line 19: There is no setting 'tp_sise'. Did you mean 'tp_size'"),
        ("device: cpu", "tp_size: 4", "line 19: tp_size is set twice"),
        ("device: cpu", "tp: 4", "line 19: tp_size is set twice"),
        ("tp_size: 2", "tp_size: two", "line 19: --tp-size must be a whole number"),
        ("args:", "arg:", "line 16: .* Did you mean 'args'"),
        ("applications", "aplications", "line 13: .* Did you mean 'applications'"),
        ("  port:", "  prot:", "line 5: .* Did you mean 'port'"),
        ("num_replicas: 1", "num_replicas: 1\n        num_replicas: 4", "line 24: num_replicas is set twice"),
        ("build_app", "other", "line 14: applications must list exactly one"),
        ("      device", "\tdevice", "line 18: It is not valid YAML"),
        ("device: cpu", "device:\xa0cpu", "It has no-break spaces"),
        (CLEAN, "# Nothing.", "is empty"),
        (CLEAN, "- a", "line 1: This must be a mapping"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_ambiguous_is_refused_with_its_line(read, old, new, message):
    with pytest.raises(ConfigError, match=message):
        read(CLEAN.replace(old, new))


def test_flags_override_the_file(draftwood, tmp_path):
    (path := tmp_path / "config.yaml").write_text(CLEAN.replace("device: cpu", "context-length: 16"))
    status, _, errors = draftwood("generate", "A prompt that is too long", "--config", path, "--tp", 1)
    assert status == 2 and "context length is 16" in errors


def test_serve_run_gives_its_arguments_as_text():
    given = {"tp-size": "2", "disable_radix_cache": "true", "watchdog_timeout": "1e3", "served_model_name": 3.5}
    expected = EngineConfig(tp_size=2, disable_radix_cache=True, watchdog_timeout=1000, served_model_name="3.5")
    assert read_arguments(given) == expected
    vllm = {"max-model-len": "1K", "speculative-config": '{"method": "mtp"}', "block-size": "16", "revision": None}
    assert read_arguments(vllm) == EngineConfig(context_length=1024, speculative_algorithm="MTP")


def test_a_vllm_config_file_is_read(read, caplog):
    found = read(
        """
        model: Qwen/Qwen3.5-397B-A17B-FP8
        port: 8000
        uvicorn-log-level: info
        tensor-parallel-size: 8
        max-model-len: 128K
        served-model-name: [3.50, other]
        enable-prefix-caching: false
        enable-lora: false
        speculative-config:
          method: mtp
          model: null
          num_speculative_tokens: 2
        default-chat-template-kwargs: {enable_thinking: false}
        default-chat-template-kwargs.budget: 7
        allowed-origins:
          - "*"
        """
    )
    assert EngineConfig(**found.settings) == EngineConfig(
        model="Qwen/Qwen3.5-397B-A17B-FP8",
        tp_size=8,
        context_length=131072,
        served_model_name="3.50",
        disable_radix_cache=True,
        speculative_algorithm="MTP",
        speculative_num_steps=2,
        default_chat_template_kwargs={"enable_thinking": False, "budget": 7},
        allowed_origins="*",
    )
    assert "--uvicorn-log-level, --served-model-name other" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("tp: 2\nenable-lora: true", "line 2: enable-lora is not supported. There is no LoRA"),
        ("default_chat_template_kwargs: {enable_thinking:false}", "line 1: .* must be a JSON object"),
        ("speculative-config:\n  method: mtp\n  method: ngram", "line 3: method is set twice"),
        (
            "speculative-config: {method: mtp}\nspeculative-algorithm: NONE",
            "line 2: speculative_algorithm is set twice",
        ),
    ],
)
def test_what_a_vllm_config_file_cannot_mean_here_is_refused_with_its_line(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)
