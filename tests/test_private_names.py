"""Each library's private names are used in one module, and these tests fail when one of them moves."""

import re
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import draftwood
from draftwood.cluster.ray_runtime import ray_internals
from draftwood.workers.distributed.torch_internals import process_group


def test_no_other_module_uses_one():
    private = re.compile(r"\b(ray|torch|dist|serve)(\.\w+)*(\.| import )_[a-zA-Z]|(from|import) vllm\b")
    files = [file for file in Path(draftwood.__file__).parent.rglob("*.py") if not file.stem.endswith("internals")]
    assert [file.name for file in files if private.search(file.read_text())] == []


def test_ray(monkeypatch):
    from ray._private.node import Node
    from ray.serve._private import client, replica
    from ray.serve.context import _get_global_client

    assert ray_internals.LOOPBACK_ONLY.keys() <= ray_internals.constants().keys()
    assert callable(Node.get_session_dir_path) and callable(_get_global_client)
    assert hasattr(client.ServeControllerClient, "http_config")
    assert "add_port_to_grpc_server(" in Path(replica.__file__).read_text()
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: address)
    ray_internals.bind_replica_to_loopback()
    assert replica.add_port_to_grpc_server(None, "[::]:0") == "127.0.0.1:0"


def test_torch():
    group = process_group(dist.HashStore(), 0, 1, "127.0.0.1", torch.device("cpu"), timedelta(seconds=7))
    assert group.options._timeout == timedelta(seconds=7) and len(group.options._devices) == 1
