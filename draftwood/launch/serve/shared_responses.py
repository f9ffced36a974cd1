"""One store of responses for all the replicas of an application, so that a conversation outlives any of them."""

import contextlib
import threading
import time
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError

from draftwood.core.errors import EngineError, last_line
from draftwood.launch.protocol.responses.input_items import Item
from draftwood.launch.serve.routes.response_store import ResponseStore

_NAMESPACE = "draftwood-responses"
_CALL_SECONDS = 120.0  # The first call waits for the actor to start.
_POLL_SECONDS = 5.0


class ResponseActor(ResponseStore):
    """No replica owns it, so it ends itself once its application is deleted."""

    def __init__(self, application: str) -> None:
        super().__init__()
        arguments = application, ray.get_runtime_context().current_actor
        threading.Thread(target=_end_with, args=arguments, daemon=True).start()


class SharedResponses:
    """The actor starts on first use. It lives on the head node, which an autoscaler never takes away."""

    def __init__(self, application: str) -> None:
        self._application, self._lock = application, threading.Lock()
        self._actor: Any = None

    def put(self, tenant: str, inputs: list[Item], response: dict[str, Any]) -> None:
        self._call("put", tenant, inputs, response)

    def body(self, tenant: str, response_id: str) -> bytes | None:
        return self._call("body", tenant, response_id)

    def conversation(self, tenant: str, response_id: str) -> tuple[bytes, ...] | None:
        return self._call("conversation", tenant, response_id)

    def output(self, tenant: str, response_id: str, index: str) -> bytes | None:
        return self._call("output", tenant, response_id, index)

    def delete(self, tenant: str, response_id: str) -> bool:
        return self._call("delete", tenant, response_id)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            with contextlib.suppress(RayActorError):
                return self._call_once(method, arguments)
            self._actor = None  # It was lost, with all that it held.
            return self._call_once(method, arguments)
        except RayError as error:
            raise EngineError(f"The store of responses did not answer ({last_line(error)}); try again.") from None

    def _call_once(self, method: str, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            actor = self._actor = self._actor or self._find_or_start()
        return ray.get(getattr(actor, method).remote(*arguments), timeout=_CALL_SECONDS)

    def _find_or_start(self) -> Any:
        named = {"name": self._application, "namespace": _NAMESPACE, "lifetime": "detached", "get_if_exists": True}
        placed = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}, "scheduling_strategy": "DEFAULT"}
        return ray.remote(ResponseActor).options(**named, **placed).remote(self._application)


def _end_with(application: str, actor: Any) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(RayError):  # Serve's controller is restarting.
            if application not in serve.status().applications:
                ray.kill(actor)
