"""Metrics and the request log. Neither contains keys, images or request text."""

import json
import logging
import os
import time
import traceback
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from treeshot.augmentation.augmented_request import Augmentation
from treeshot.models.roles import Models

log = logging.getLogger("treeshot.requests")

METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_BUCKETS = 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120


@dataclass(slots=True)
class RequestRecord:
    """The data that is logged and measured for one /v1 request."""

    route: str
    key_name: str = ""
    collection: str = ""
    status: int = 499
    """As in nginx, 499 means that the client disconnected before the response started."""
    augmentation: Augmentation = field(default_factory=Augmentation)
    started_at: float = field(default_factory=time.perf_counter)


class Telemetry:
    def __init__(self, models: Models) -> None:
        self._models = models
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        common: dict[str, Any] = {"namespace": "treeshot", "registry": registry}
        self._requests = Counter("requests", "Requests to /v1.", ["route", "status"], **common)
        self._augmented_requests = Counter(
            "augmented", "Requests sent with shots or evidence.", ["rerank"], **common
        )
        self._shots = Counter("shots", "Shots sent.", **common)
        self._evidence = Counter("evidence", "Evidence items sent.", **common)
        self._added_tokens = Counter("added_tokens", "Estimated prompt tokens added.", **common)
        self._fallbacks = Counter("fallbacks", "Stages skipped or cut short.", ["stage"], **common)
        self._scorer_requests = Counter("scorer_requests", "Calls to the scorer.", **common)
        self._scorer_tokens = Counter("scorer_tokens", "Tokens that the scorer read and wrote.", **common)
        self._stage_seconds = Histogram(
            "stage_seconds", "Time in each stage.", ["stage"], buckets=_BUCKETS, **common
        )
        self._open_requests = Gauge(
            "open_requests", "Requests under way.", multiprocess_mode="livesum", **common
        )
        self._model_down = Gauge(
            "model_down", "1 while it is being skipped.", ["role"], multiprocess_mode="livemax", **common
        )

    def start_request(self, route: str) -> RequestRecord:
        self._open_requests.inc()
        return RequestRecord(route)

    def finish_request(self, request_record: RequestRecord) -> None:
        selection = request_record.augmentation.selection
        trace = request_record.augmentation.trace
        self._open_requests.dec()
        self._requests.labels(request_record.route, request_record.status).inc()
        for stage, seconds in trace.seconds.items():
            self._stage_seconds.labels(stage).observe(seconds)
        for fallback in trace.fallbacks:
            self._fallbacks.labels(fallback.stage).inc()
        if not selection.is_empty:
            self._augmented_requests.labels(selection.rerank).inc()
            self._shots.inc(len(selection.hits))
            self._evidence.inc(len(selection.evidence))
            self._added_tokens.inc(request_record.augmentation.added_tokens)
        if selection.usage.requests:
            self._scorer_requests.inc(selection.usage.requests)
            self._scorer_tokens.inc(selection.usage.tokens)
        if "rerank" in trace.seconds or selection.usage.requests:
            self._update_model_gauges()
        if log.isEnabledFor(logging.INFO):
            log.info("request", extra={"fields": _build_log_fields(request_record)})

    def _update_model_gauges(self) -> None:
        for role, state in self._models.get_breaker_states().items():
            self._model_down.labels(role).set(state.is_down)

    def render_metrics(self) -> bytes:
        self._update_model_gauges()
        if METRICS_DIRECTORY_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        shared_registry = CollectorRegistry()
        MultiProcessCollector(shared_registry)  # type: ignore[no-untyped-call]
        return generate_latest(shared_registry)


class JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[2]:
            line["error"] = _format_traceback(record.exc_info)
        return json.dumps(line)


def _format_traceback(exc_info: Any) -> list[str]:
    """Return the stack frames and exception type. The message is omitted: it may quote a key or an image."""
    frames = (f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(exc_info[2]))
    return [*frames, exc_info[0].__name__]


def _build_log_fields(request_record: RequestRecord) -> dict[str, Any]:
    selection = request_record.augmentation.selection
    trace = request_record.augmentation.trace
    fields = {
        "route": request_record.route,
        "status": request_record.status,
        "ms": round((time.perf_counter() - request_record.started_at) * 1000, 1),
        "caller": request_record.key_name,
    }
    if not selection.is_empty or trace.fallbacks:
        fields |= {
            "collection": request_record.collection,
            "rerank": selection.rerank,
            "examples": [hit.example.id for hit in selection.hits],
            "evidence": len(selection.evidence),
            "added_tokens": request_record.augmentation.added_tokens,
            "fallbacks": trace.messages,
            "stage_ms": {stage: round(seconds * 1000, 1) for stage, seconds in trace.seconds.items()},
        }
    return fields
