"""TLS, and the files for deploying as far as they can be read without their platforms."""

import re
import sys

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from draftwood.launch.cli.config_file import read_config
from draftwood.launch.serve import gate
from tests.support.certificates import write_certificate
from tests.support.servers import ROOT, Server, free_port, running


def test_the_local_server_takes_its_certificate_from_a_vllm_config(tiny_chat, tmp_path):
    certificate, key = write_certificate(tmp_path)
    server, config = Server(free_port(), certificate=certificate), tmp_path / "config.yaml"
    config.write_text(f"port: {server.port}\nssl-certfile: {certificate}\nssl-keyfile: {key}\nexecutor: local\n")
    command = [sys.executable, "-m", "draftwood", "serve", tiny_chat, "--config", config]
    with running(command, tmp_path / "log", f"at {server.url}/v1"):
        assert server.json("/v1/completions", {"prompt": "a"})["usage"]["completion_tokens"]
    assert re.match(r"\d{4}-\d\d-\d\d [\d:,]+ INFO Loading", (tmp_path / "log").read_text())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ssl-certfile", "cert.pem"], "needs both"),
        (["--ssl-certfile", "", "--ssl-keyfile", ""], "needs both"),
        (["--ssl-certfile", "absent", "--ssl-keyfile", "key.pem"], "No such file"),
        (["--ssl-certfile", "cert.pem", "--ssl-keyfile", "other/key.pem"], "belong together"),
        (["--ssl-ca-certs", "cert.pem"], "certificates are not checked"),
    ],
)
def test_a_server_that_cannot_have_its_tls_does_not_start(draftwood, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    write_certificate(tmp_path), write_certificate(tmp_path / "other")
    status, _, errors = draftwood("serve", *flags)
    assert status == 2 and message in errors


@pytest.mark.parametrize(
    "path",
    [ROOT / "ray_config.yaml", *(ROOT / "examples").glob("*.yaml"), ROOT / "examples/deploy/rayservice.yaml"],
    ids=lambda path: path.name,
)
def test_each_serve_config_is_valid_and_has_draftwoods_part_of_serve(path, tmp_path):
    text = yaml.safe_load(path.read_text()).get("spec", {}).get("serveConfigV2") or path.read_text()
    (copy := tmp_path / "config.yaml").write_text(text)
    assert read_config(copy).settings["model"]
    variables = ServeDeploySchema.model_validate(yaml.safe_load(text)).controller_options.runtime_env["env_vars"]
    assert variables == {
        name: value for name, value in gate.variables("/", hides_routes=True).items() if name.startswith("RAY_")
    }
