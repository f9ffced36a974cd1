"""OpenTelemetry spans: one for a request, and within it one each for its queueing, prefill and decoding."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

from draftwood.core.errors import ConfigError
from draftwood.launch.serve.observability.record import RequestRecord

_MODULES = {"grpc": "grpc", "http/protobuf": "http"}
_CONVENTIONS = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


def exporter_class() -> Any:
    names = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    if (protocol := next(filter(None, map(os.environ.get, names)), "grpc")) not in _MODULES:
        raise ConfigError(f"{names[0]} must be {' or '.join(_MODULES)}, not {protocol!r}.")
    try:
        module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{_MODULES[protocol]}.trace_exporter")
    except ImportError:
        raise ConfigError("--otlp-traces-endpoint needs OpenTelemetry's exporter; install the extra `otlp`.") from None
    return module.OTLPSpanExporter


class Spans:
    """They are made once a request has ended, and sent from a thread, so a slow collector holds up nobody."""

    def __init__(self, endpoint: str, model: str) -> None:
        exporter = exporter_class()(endpoint=endpoint)
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "draftwood"}
        self._provider = TracerProvider(resource=Resource.create(service))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer, self._model = self._provider.get_tracer("draftwood"), model

    def add(self, headers: Mapping[str, str], route: str, status: int, record: RequestRecord, seconds: float) -> None:
        from opentelemetry import propagate, trace

        counts, timings = record.usage()
        facts = {"http.request.method": "POST", "http.route": route, "http.response.status_code": status}
        facts |= {"gen_ai.request.model": self._model, "draftwood.request_id": record.id}
        facts |= {"gen_ai.response.id": record.response_id} if record.response_id else {}
        facts |= {_CONVENTIONS.get(name, f"draftwood.{name}"): count for name, count in counts.items()}
        parent, end = propagate.extract(headers), record.began_ns + int(1e9 * seconds)
        span = self._tracer.start_span(f"POST {route}", parent, trace.SpanKind.SERVER, facts, None, record.began_ns)
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        if timings:  # The controller's clock may be another host's, so they are counted back from the end.
            within, start = trace.set_span_in_context(span), max(end - int(1e6 * timings.total_ms), record.began_ns)
            for name, milliseconds in timings.to_dict().items():
                phase = self._tracer.start_span(name.removesuffix("_ms"), within, start_time=start)
                phase.end(start := min(start + int(1e6 * milliseconds), end))
        span.end(end)

    def close(self) -> None:
        self._provider.shutdown()
