"""`draftwood serve`: runs the application on a cluster until it is told to stop, then drains it."""

import contextlib
import logging
import re
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pydantic
import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ServeDeploySchema

from draftwood.cluster.ray_runtime import ray_cluster, ray_internals
from draftwood.cluster.ray_runtime.placement import Bundle, place
from draftwood.cluster.ray_runtime.ray_head import no_room
from draftwood.cluster.startup import on_cluster
from draftwood.core.config import EngineConfig, did_you_mean
from draftwood.core.errors import ConfigError, EngineError, last_line
from draftwood.launch.serve import DEPLOYMENT, IMPORT_PATH, autoscaling, gate
from draftwood.launch.serve.address import announcement, listen
from draftwood.launch.serve.deployment import bind
from draftwood.launch.serve.readiness import lack_of_room, progress_of
from draftwood.workers.resolved_config import ResolvedConfig

logger = logging.getLogger("draftwood")

_NAME = "draftwood"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_STARTS_WITH = ("proxy_location", "http_options", "grpc_options", "tracing_config", "controller_options")
_POLL_SECONDS, _PROGRESS_SECONDS = 5.0, 10.0


def serve_on_ray(config: EngineConfig, serving: dict[str, Any], replicas: int | None) -> int:
    """`serving` is a Serve config with at most our application."""
    (application,) = serving.setdefault("applications", [{"import_path": IMPORT_PATH}])
    options = _deployment_options(serving)
    options |= {"num_replicas": replicas, "autoscaling_config": None} if replicas else {}
    name, prefix = application.get("name") or config.name or _NAME, application.get("route_prefix") or "/"
    config, http = replace(config, name=config.name or name), serving["http_options"]
    address: tuple[str, int] = http["host"], http["port"]
    logger.setLevel(config.log_level.upper())
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
    logger.info("Connecting to Ray.")
    with on_cluster(config, serves=True) as resolved:
        if name in serve.status().applications:
            raise ConfigError(f"A Serve application named {name!r} is running already; choose another --name.")
        if is_first := not serve.status().proxies:
            listen(*address).close()
        else:
            _require_same_listener(http)
        bundles = _bundles(resolved, options)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            logs = serving.get("logging_config") or _QUIET
            given = ((serving.get("controller_options") or {}).get("runtime_env") or {}).get("env_vars", {})
            variables = gate.variables(prefix, hides_routes=bool(config.api_key)) | given
            serving = serving | {"controller_options": {"runtime_env": {"env_vars": variables}}}
            logger.info("Starting Ray Serve.")
            serve.start(**{key: serving[key] for key in _STARTS_WITH if key in serving}, logging_config=logs)
            app = bind(config, bundles, **options)
            logger.info("Starting the replicas.")
            with _reporting_progress(config.name or name):
                serve.run(app, name=name, route_prefix=prefix, logging_config=application.get("logging_config") or logs)
            logger.info(announcement(config, *address, prefix, has_tls=bool(http.get("ssl_certfile"))))
            _run_until_drained(name)
        except (RuntimeError, ValueError, RayServeException) as error:
            raise _cause_of(error) from None
        finally:
            if not ray_cluster.is_private():  # That ends as a whole.
                serve.delete(name, _blocking=False)
                if is_first and not serve.status().applications:
                    serve.shutdown()
    return 0


def _require_same_listener(http: dict[str, Any]) -> None:
    if not (running := ray_internals.serve_http_options()):
        return
    if (running.host, running.port) != (http["host"], http["port"]):
        raise ConfigError(
            "Serve already runs on this cluster, and all its applications share one address; "
            f"pass --host {running.host} --port {running.port}, or run `serve shutdown` first."
        )
    if running.ssl_certfile != http.get("ssl_certfile"):
        raise ConfigError(
            f"Serve already runs on this cluster, with the certificate {running.ssl_certfile or 'left out'}; "
            "give the same, or run `serve shutdown` first."
        )


def _bundles(resolved: ResolvedConfig, options: dict[str, Any]) -> list[Bundle]:
    """Of one replica. A spare GPU goes to its drafter only if no later replica could need it."""
    if autoscaling.autoscales(options):
        return place(resolved, 0).bundles
    count, free = options.get("num_replicas") or 1, int(ray.available_resources().get("GPU", 0))
    bundles = place(resolved, free // count).bundles
    if resolved.device == "cuda" and count * resolved.config.tp_size > free and not ray_cluster.can_grow():
        raise no_room(bundles * count)
    return bundles


@contextlib.contextmanager
def _reporting_progress(name: str) -> Iterator[None]:
    over = threading.Event()

    def report() -> None:
        while not over.wait(_PROGRESS_SECONDS):
            with contextlib.suppress(RayError):  # On a private cluster, a replica's own log is printed here.
                if progress := lack_of_room() or (not ray_cluster.is_private() and progress_of(name)):
                    logger.info(progress)

    (thread := threading.Thread(target=report, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()  # Once Ray is shut down, a call would start it again.


def _deployment_options(serving: dict[str, Any]) -> dict[str, Any]:
    try:
        (checked,) = ServeDeploySchema.model_validate(serving).applications
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(f"In --config, {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    (application,) = serving["applications"]
    options: dict[str, Any] = {}
    for given, schema in zip(application.get("deployments") or (), checked.deployments, strict=True):
        if schema.name != DEPLOYMENT:
            raise ConfigError(f"In --config, the deployment's name must be {DEPLOYMENT}, not {schema.name}.")
        for key in given.keys() - (known := type(schema).model_fields).keys():
            raise ConfigError(f"In --config, a deployment has no option {key!r}.{did_you_mean(key, known)}")
        options |= given
    if environment := application.get("runtime_env"):
        options["ray_actor_options"] = {"runtime_env": environment} | options.get("ray_actor_options", {})
    return options


def _run_until_drained(name: str) -> None:
    try:
        while name in serve.status().applications:
            time.sleep(_POLL_SECONDS)
        logger.info(f"The application {name} was deleted.")
    except KeyboardInterrupt:
        logger.info("Finishing the running requests. Interrupt again to stop waiting.")
        serve.delete(name, _blocking=False)  # Its own wait gives up after a minute.
        while name in serve.status().applications:
            time.sleep(0.2)


def _cause_of(error: Exception) -> Exception:
    """Serve gives a replica's failure as the text of its traceback."""
    if found := re.findall(rf"{ConfigError.__module__}\.(\w+): (.*)", str(error)):
        kind, message = found[-1]
        return (ConfigError if kind == ConfigError.__name__ else EngineError)(message)
    return EngineError(f"Ray Serve could not run the application ({last_line(error)}).")
