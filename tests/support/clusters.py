"""A cluster from `ray start`, used through Ray's own commands. It stays on loopback, as the private cluster does."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import textwrap
import urllib.request
from pathlib import Path

import psutil
import yaml

from tests.support.engines import wait_until
from tests.support.servers import ROOT, Server, free_port, running, signal_all

BIN = Path(sys.executable).parent


class Cluster:
    def __init__(self, home, variables):
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.home, self.server = home, Server(free_port())
        self.port, self.dashboard, self.metrics_port = free_port(), free_port(), free_port()
        self.environment = {"HF_HOME": str(cache / "huggingface"), "XDG_CACHE_HOME": str(cache), **os.environ} | {
            "HOME": str(home),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAY_ADDRESS": f"127.0.0.1:{self.port}",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_DASHBOARD_ADDRESS": f"http://127.0.0.1:{self.dashboard}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            **variables,
        }

    def run(self, *command, status=0, **variables):
        environment = self.environment | variables
        done = subprocess.run(list(map(str, command)), env=environment, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def python(self, code, **variables):
        """What another driver prints last, as JSON."""
        opening = "import json, ray, draftwood\nfrom ray import serve\n"
        opening += "ray.init(namespace='other', log_to_driver=False)\n"
        return json.loads(self.run(sys.executable, "-c", opening + textwrap.dedent(code), **variables).splitlines()[-1])

    def deploy(self, arguments, **options):
        """examples/cpu.yaml, with changes. An option of `None` is left out."""
        config = yaml.safe_load((ROOT / "examples/cpu.yaml").read_text())
        config["http_options"]["port"], (application,) = self.server.port, config["applications"]
        application["args"] |= arguments
        options = application["deployments"][0] | options
        application["deployments"] = [{name: value for name, value in options.items() if value is not None}]
        (path := self.home / "config.yaml").write_text(yaml.safe_dump(config))
        self.run(BIN / "serve", "deploy", path)

    def submit(self, *flags, status=0):
        job = ["ray", "job", "submit", "--working-dir", "examples", "--", "draftwood", "generate"]
        return self.run(BIN / job[0], *job[1:], *flags, status=status)

    def applications(self):
        """As Serve's REST API describes them."""
        return json.loads(self.get(self.dashboard, "/api/serve/applications/"))["applications"]

    def application(self):
        found = self.applications()["smol"]
        assert found["status"] != "DEPLOY_FAILED", found
        return found

    def replicas(self):
        """The process ids of those that run."""
        listed = self.application()["deployments"].get("Draftwood", {}).get("replicas", ())
        return {replica["pid"] for replica in listed if replica["state"] == "RUNNING"}

    def await_replicas(self, count, without=frozenset()):
        wait_until(lambda: len(found := self.replicas()) == count and not found & without, seconds=300, pause=0.5)
        return self.replicas()

    def actors(self, kind=""):
        """The processes of those whose class begins so."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                title = "".join(process.cmdline())
                found += [process] * (title.startswith(f"ray::{kind}") and "Agent" not in title)
        return found

    @contextlib.contextmanager
    def terminating(self):
        """SIGTERM to the actors. The other processes follow later, since a raylet may kill its actors within 50 ms."""
        family, actors = psutil.Process(self.process.pid).children(recursive=True), self.actors()
        try:
            signal_all(actors, signal.SIGTERM)
            yield
        finally:
            signal_all([self.process], signal.SIGTERM)
            signal_all(family, signal.SIGKILL)

    def node(self, cpus, gpus, labels=None):
        """With declared GPUs. `ray start` refuses to add a node on loopback."""
        code = f"""
            import time
            from ray._private import node, parameter
            sizes = dict(num_cpus={cpus}, num_gpus={gpus}, object_store_memory={128 << 20}, labels={labels or {}})
            ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
            node.Node(parameter.RayParams(gcs_address="127.0.0.1:{self.port}", **sizes, **ports), head=False)
            print("Joined")
            time.sleep(600)
        """
        command = [sys.executable, "-c", textwrap.dedent(code)]
        return running(command, self.home / "node-log", "Joined", env=self.environment)

    def get(self, port, path):
        """From one of Ray's own servers."""
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        with urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}{path}", None, headers)) as page:
            return page.read().decode()


@contextlib.contextmanager
def started_cluster(home, cpus=2, **variables):
    cluster = Cluster(home, variables)
    ports = ["--port", cluster.port, "--dashboard-port", cluster.dashboard, "--ray-client-server-port", free_port()]
    ports += ["--dashboard-agent-listen-port", 0, "--min-worker-port", 0, "--max-worker-port", 0]
    ports += ["--metrics-export-port", cluster.metrics_port]
    sizes = ["--num-cpus", cpus, "--num-gpus", 0, "--object-store-memory", 128 << 20]
    with tempfile.TemporaryDirectory() as folder:  # Its sockets need a short path.
        cluster.logs = Path(folder, "session_latest", "logs")
        command = [BIN / "ray", "start", "--head", "--block", "--temp-dir", folder, *ports, *sizes]
        with running(command, home / "log", "Ray runtime started", env=cluster.environment) as cluster.process:
            yield cluster
