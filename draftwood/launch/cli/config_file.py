"""Reads `--config`: a Ray Serve config with a Draftwood application in it, or a flat mapping of settings."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from draftwood.core.config import GivenSettings, did_you_mean, setting_name
from draftwood.core.errors import ConfigError
from draftwood.core.files import read_text
from draftwood.launch.serve import IMPORT_PATH, is_ours

_TOP_KEYS = {"applications", "http_options", "proxy_location", "logging_config"}
_TOP_KEYS |= {"grpc_options", "tracing_config", "target_capacity", "controller_options", "config_id"}
_APPLICATION_KEYS = {"name", "route_prefix", "import_path", "args", "runtime_env", "deployments", "logging_config"}
_APPLICATION_KEYS |= {"external_scaler_enabled", "autoscaling_policy", "host", "port"}
_HTTP_KEYS = ("host", "port", "ssl_certfile", "ssl_keyfile")
_HTTP_OPTIONS = {*_HTTP_KEYS, "root_path", "request_timeout_s", "keep_alive_timeout_s"}
_HTTP_OPTIONS |= {"ssl_keyfile_password", "ssl_ca_certs"}
_NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class ConfigFile:
    settings: dict[str, Any] = field(default_factory=dict)
    serve: dict[str, Any] = field(default_factory=dict)  # Ray Serve's part, with our application as the only one.


def read_config(path: Path) -> ConfigFile:
    text = read_text(path, "--config")
    try:
        document, root = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " It has no-break spaces, as from a web page; type plain ones." if "\N{NO-BREAK SPACE}" in text else ""
        raise ConfigError(f"{path}{line}: It is not valid YAML ({error.problem}).{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML ({str(error).splitlines()[0]}).") from None
    return _Reader(path).read(root, document)


class _Reader:
    """It works on YAML's nodes, which know their lines, their text as typed, and keys that are given twice."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, root: yaml.Node | None, document: Any) -> ConfigFile:
        if root is None:
            raise ConfigError(f"{self._path} is empty; see ray_config.yaml for an example.")
        top = self._mapping(root)
        if not top.keys() & _TOP_KEYS:
            http = {
                setting_name(key): document[key] for key in [*top] if setting_name(key) in _HTTP_KEYS and top.pop(key)
            }
            return ConfigFile(self._settings(top), {"http_options": http})
        self._require_known(top, _TOP_KEYS)
        if "http_options" in top and top["http_options"][1].tag != _NULL:
            self._require_known(self._mapping(top["http_options"][1]), _HTTP_OPTIONS)
        listed = top["applications"][1] if "applications" in top else root
        applications = [self._mapping(node) for node in listed.value] if isinstance(listed, yaml.SequenceNode) else []
        for application in applications:
            self._require_known(application, _APPLICATION_KEYS)
            if isinstance(deployments := application.get("deployments", (None, None))[1], yaml.SequenceNode):
                for deployment in deployments.value:
                    self._mapping(deployment)
        paths = [str(each["import_path"][1].value) if "import_path" in each else "" for each in applications]
        ours = [index for index, found in enumerate(paths) if is_ours(found)]
        if len(ours) != 1:
            with self._at(listed):
                raise ConfigError(f"applications must list exactly one with the import_path {IMPORT_PATH}.")
        _, arguments = applications[ours[0]].get("args", (None, None))
        settings = {} if arguments is None or arguments.tag == _NULL else self._settings(self._mapping(arguments))
        return ConfigFile(settings, document | {"applications": [document["applications"][ours[0]]]})

    def _settings(self, entries: dict[str, tuple[yaml.Node, yaml.Node]]) -> dict[str, Any]:
        given = GivenSettings(as_text=True)
        for key, (key_node, node) in entries.items():
            if isinstance(node, yaml.MappingNode):
                self._mapping(node)  # Refuses a key that is given twice.
            with self._at(key_node):
                given.add(key, _value_of(node, as_json="." in key))
        given.warn()
        return {name: value for name, value in given.values.items() if value is not None}

    def _mapping(self, node: yaml.Node) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            with self._at(node):
                raise ConfigError("This must be a mapping, with lines such as `name: value`.")
        typed = set()
        for key, _ in node.value:
            if str(key.value) in typed:
                with self._at(key):
                    raise ConfigError(f"{key.value} is set twice; keep one.")
            typed.add(str(key.value))
        yaml.SafeLoader("").flatten_mapping(node)  # Takes in what `<<` refers to.
        return {str(key.value): (key, value) for key, value in node.value}

    def _require_known(self, entries: dict[str, tuple[yaml.Node, yaml.Node]], known: Collection[str]) -> None:
        for key, (node, _) in entries.items():
            if key not in known:
                with self._at(node):
                    hint = did_you_mean(key, known) or " An engine's settings go under its application's args."
                    raise ConfigError(f"A Serve config has no key {key!r} here.{hint}")

    @contextlib.contextmanager
    def _at(self, node: yaml.Node) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{self._path}, line {node.start_mark.line + 1}: {error}") from None


def _value_of(node: yaml.Node, *, as_json: bool) -> Any:
    """A scalar's text, so that a key such as 0123 does not become a number. What stands for JSON keeps its types."""
    is_typed = as_json or isinstance(node, yaml.MappingNode) or node.tag == _NULL
    return (yaml.SafeLoader if is_typed else yaml.BaseLoader)("").construct_document(node)
