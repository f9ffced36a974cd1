"""Serve the OpenAI API with Ray Serve."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from draftwood.core.config import EngineConfig, setting_name
from draftwood.core.errors import ConfigError
from draftwood.core.vllm_settings import split_replicas
from draftwood.launch.cli.flags import positive
from draftwood.launch.serve.address import listen, tls_options
from draftwood.launch.serve.keys import for_serving

_HOST, _PORT = "127.0.0.1", 30000
_PATHS = ("model", "tokenizer_path", "chat_template", "speculative_draft_model_path")
_NEW_PATHS = ("trace_file", "speculative_learn")  # These need not exist yet.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="As --model.")
    parser.add_argument("--host", help=f"Default: {_HOST}.")
    parser.add_argument("--port", type=int, metavar="N", help=f"Default: {_PORT}.")
    parser.add_argument("--ssl-certfile", metavar="FILE", help="Serve HTTPS with this certificate chain, in PEM.")
    parser.add_argument("--ssl-keyfile", metavar="FILE", help="Its private key.")
    parser.add_argument("--num-replicas", type=positive, metavar="N", help="Engines behind the one port. Default: 1.")


def names_model(words: Sequence[str]) -> bool:
    """Whether the model comes first or as a flag, so that no later word can be it."""
    flags = {setting_name(word.partition("=")[0]) for word in words if word.startswith("--")}
    return bool(words and not words[0].startswith("-")) or not flags.isdisjoint(["model", "model_path"])


def engines(arguments: argparse.Namespace) -> tuple[EngineConfig, int | None]:
    """Their config, and their number if it was given."""
    positional = {"model": arguments.model_name} if arguments.model_name else {}
    if positional and (model := arguments.settings.get("model")):
        raise ConfigError(f"The model is given twice, as {arguments.model_name} and as {model}; keep one.")
    settings, count = split_replicas(arguments.config.settings | arguments.settings | positional)
    return EngineConfig(**settings), arguments.num_replicas or (count if count > 1 else None)


def run(arguments: argparse.Namespace) -> int:
    config, replicas = engines(arguments)
    config, serving = for_serving(config), arguments.config.serve
    http = serving.get("http_options") or {}
    host = arguments.host or http.get("host", _HOST)
    port = http.get("port", _PORT) if arguments.port is None else arguments.port
    port = int(port) if isinstance(port, str) and port.isdecimal() else port
    if not (isinstance(host, str) and type(port) is int and 0 < port < 1 << 16):
        raise ConfigError(f"Cannot listen on {host} at port {port}; give a host's address, and a port up to 65535.")
    flags = {name: given for name in ("ssl_certfile", "ssl_keyfile") if (given := getattr(arguments, name)) is not None}
    tls = tls_options(http | flags)
    if config.otlp_traces_endpoint:
        from draftwood.launch.serve.observability.spans import exporter_class

        exporter_class()  # Before the weights load.
    if config.executor == "local":
        from draftwood.launch.serve.in_process import serve_in_process

        prefixes = {each.get("route_prefix") or "/" for each in serving.get("applications", ())}
        if (replicas or 1) > 1 or http.keys() - {"host", "port", *tls} or prefixes - {"/"}:
            raise ConfigError(
                "--executor local runs one replica at /, without Serve's options; for more, use --executor ray."
            )
        return serve_in_process(config, listen(host, port), tls)

    from draftwood.launch.serve.on_ray import serve_on_ray

    serving = serving | {"http_options": http | tls | {"host": host, "port": port}}
    return serve_on_ray(_anchored(config), serving, replicas)


def _anchored(config: EngineConfig) -> EngineConfig:
    """A replica has another working directory."""
    paths = {name: Path(given).expanduser() for name in _PATHS if (given := getattr(config, name))}
    changes: dict[str, Any] = {name: path.absolute() for name, path in paths.items() if os.path.exists(path)}
    changes |= {name: Path(given).expanduser().absolute() for name in _NEW_PATHS if (given := getattr(config, name))}
    if folders := config.speculative_allowed_dirs:
        changes["speculative_allowed_dirs"] = [Path(folder).expanduser().absolute() for folder in folders]
    return replace(config, served_model_name=config.served_model_name or config.model, **changes)
