"""Cached tokens of 16 growing conversations, on one replica and on two: python -m benchmarks.routing"""

import argparse
import sys
import tempfile
from pathlib import Path

import yaml

from draftwood.launch.serve import DEPLOYMENT, IMPORT_PATH
from tests.support.conversations import converse, requests_by_replica
from tests.support.servers import Server, free_port, running

SERVES_OWN = {"request_router_config": {}}
CASES = {"One replica": (1, {}), "Two replicas": (2, {}), "Two, with Serve's own router": (2, SERVES_OWN)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=10)
    arguments, alone = parser.parse_args(), None
    for name, (replicas, options) in CASES.items():
        settings = {"model": arguments.model, "cpu_threads": 1, "speculative_algorithm": "NONE"}
        deployment = {"name": DEPLOYMENT, "num_replicas": replicas, **options}
        config = {"applications": [{"import_path": IMPORT_PATH, "args": settings, "deployments": [deployment]}]}
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "config.yaml")).write_text(yaml.safe_dump(config))
            server = Server(free_port())
            command = [sys.executable, "-m", "draftwood", "serve", "--config", path, "--port", server.port]
            with running(command, Path(folder, "log"), "Serving "):
                prompts, cached = converse(server, turns=arguments.turns)
                served = sorted(requests_by_replica(server).values())
        alone = alone or cached
        print(f"{name}: {cached} of {prompts} tokens cached, {cached / alone:.1%} of one's; requests {served}")


if __name__ == "__main__":
    main()
