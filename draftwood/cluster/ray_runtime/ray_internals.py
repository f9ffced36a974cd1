"""Every use of a private name of Ray."""

from collections.abc import Callable, MutableMapping
from typing import Any

from ray._private import ray_constants, state, worker

# This makes 127.0.0.1 the node's address. Ray read it from the environment when it was imported.
LOOPBACK_ONLY = {"ENABLE_RAY_CLUSTER": False}


def constants() -> MutableMapping[str, Any]:
    return vars(ray_constants)


def session_folder() -> str:
    return worker.global_worker.node.get_session_dir_path()


def is_alive(actor: Any) -> bool:
    """Its constructor has returned. The public way to ask needs the dashboard, which a private cluster lacks."""
    if worker.global_worker.mode is None:  # Through Ray Client there is no asking.
        return True
    return bool(state.actors(actor._actor_id.hex()).get("State") == "ALIVE")


def serve_http_options() -> Any:
    """Of the Serve instance that is running."""
    from ray.serve.context import _get_global_client

    return _get_global_client().http_config


def amend_serve_configs(amend: Callable[[Any], Any]) -> None:
    """In Serve's controller: each application's config passes through `amend` before its options are applied."""
    from ray.serve._private import application_state

    override = application_state.override_deployment_info
    application_state.override_deployment_info = lambda infos, config, *rest, **named: override(
        infos, config and amend(config), *rest, **named
    )


def bind_replica_to_loopback() -> None:
    """Once a replica is built, Serve opens a gRPC port for it on every interface, even on a node that has only one."""
    from ray.serve._private import replica

    add = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add(server, address.replace("[::]", "127.0.0.1"))
