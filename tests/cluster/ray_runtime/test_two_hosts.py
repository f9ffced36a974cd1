import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from draftwood import ConfigError
from draftwood.models.loading.checkpoint import Checkpoint
from tests.support.servers import ROOT

pytestmark = pytest.mark.ray

ISOLATED = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]


@pytest.mark.skipif(not (shutil.which("unshare") and shutil.which("ip")), reason="needs unshare and ip")
def test_a_stream_outlives_the_host_of_a_rank_and_of_the_drafter(tiny, tmp_path):
    if subprocess.run([*ISOLATED, "ip", "link", "add", "type", "veth"], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    environment = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": cache, "RAY_USAGE_STATS_ENABLED": "0"}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
    environment["RAY_worker_niceness"] = "0"  # Or the other tests would starve its actors.
    command = [*ISOLATED, sys.executable, "-m", "tests.support.two_hosts", shutil.copytree(tiny, tmp_path / "model")]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=360)
    assert done.returncode == 0 and "The stream ended" in done.stdout, done.stdout[-3000:] + done.stderr[-6000:]


def test_a_node_that_lacks_the_models_folder_says_what_to_do(tiny, tmp_path):
    checkpoint = Checkpoint.locate(shutil.copytree(tiny, tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(ConfigError, match=r"has no folder.*on every node, or give a Hub name"):
        checkpoint.weight_files()
