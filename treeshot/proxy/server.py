"""Run the proxy under uvicorn, in this process or in several."""

import logging
import os
import resource
import socket
import sys
import tempfile
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.supervisors import Multiprocess

from treeshot.errors import BadInput, TreeshotError
from treeshot.models.remote.client import is_loopback
from treeshot.proxy.app import create_app
from treeshot.proxy.auth import Authenticator
from treeshot.proxy.telemetry import METRICS_DIRECTORY_VARIABLE, JsonLinesFormatter
from treeshot.runtime import Runtime
from treeshot.settings import Settings

log = logging.getLogger(__name__)

_GIL_SWITCH_SECONDS = 0.001
"""The event loop can wait this long for the GIL after each system call, if a thread is busy. The default is 5 ms."""


def run_server(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM. Responses in progress then have `settings.drain_seconds` to finish."""
    if not is_loopback(settings.host) and not Authenticator(settings).has_keys:
        raise BadInput(
            f"listening on {settings.host} needs an API key: set TREESHOT_API_KEY, or keys in --config"
        )
    _raise_open_file_limit()
    app = _build_app(settings.model_dump())  # validates the settings before any worker starts
    with _create_listener(settings.host, settings.port) as listener:
        if settings.workers == 1:
            config = create_server_config(app, settings)
            _log_listen_address(listener)
            with suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listener])
            return
        config = create_server_config(partial(_build_app, settings.model_dump()), settings, factory=True)
        _log_listen_address(listener)
        with tempfile.TemporaryDirectory(prefix="treeshot-metrics-") as metrics_directory:
            os.environ.setdefault(METRICS_DIRECTORY_VARIABLE, metrics_directory)
            Multiprocess(config, [listener]).run()


def create_server_config(app: Any, settings: Settings, **overrides: Any) -> uvicorn.Config:
    options: dict[str, Any] = {
        "workers": settings.workers,
        "lifespan": "on",
        "http": _HttpProtocol,
        "ws": "none",
        "log_config": _create_logging_config(settings.log_level),
        "access_log": False,
        "proxy_headers": False,
        "server_header": False,  # the target's own Server and Date are relayed
        "date_header": False,
        "timeout_keep_alive": 75,  # longer than clients and load balancers keep an idle connection
        "timeout_graceful_shutdown": settings.drain_seconds,
        "timeout_worker_healthcheck": 120,  # importing PyTorch can delay a worker's health check
    }
    return uvicorn.Config(app, **options | overrides)


class _HttpProtocol(HttpToolsProtocol):
    """Ignores the h2c upgrade that Java's client requests, because httptools drops such a request's body."""

    def data_received(self, data: bytes | memoryview) -> None:
        data = bytes(data)
        between_requests = self.cycle is None or self.cycle.response_complete
        if between_requests and data.find(b"\nUpgrade: h2c\r", 0, data.find(b"\r\n\r\n") + 1) >= 0:
            data = data.replace(b"\nUpgrade: h2c\r", b"\nTrailer: h2c\r", 1)  # same length, and not relayed
        super().data_received(data)


def _build_app(settings_values: dict[str, Any]) -> ASGIApp:
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    return create_app(Runtime(Settings(**settings_values)), close_runtime=True)


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise TreeshotError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def _log_listen_address(listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    log.info("listening on %s/v1, with the inspector at %s/ui", url, url)


def _raise_open_file_limit() -> None:
    """Raise the soft limit on open files, usually 1,024 or 256, because each stream uses two sockets."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    requested_limit = 10_240 if hard_limit == resource.RLIM_INFINITY else hard_limit
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, requested_limit), hard_limit))


def _create_logging_config(level: str) -> dict[str, Any]:
    # Other libraries stay at WARNING, because at DEBUG they log keys and images.
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"json": {"()": JsonLinesFormatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {"treeshot": {"level": level.upper()}},
    }
