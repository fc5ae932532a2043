"""Start treeshot and a LiteLLM gateway as real processes on loopback. The benchmarks use this too."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from psycopg import pq

from treeshot.store.embedded_postgres.server import _build_unprivileged_prefix, get_executable_path

ROOT = Path(__file__).parents[2]
# The real command line, with the encoder that needs no download.
COLOUR_ENCODER_SCRIPT = Path(__file__).with_name("serve_colours.py")
GATEWAY_VERSIONS = "latest", "oldest"
MASTER_KEY = f"sk-{secrets.token_hex(32)}"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class ServiceProcess:
    def __init__(self, command, port, log, env):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.log = Path(log)
        environment = os.environ | {"PYTHONPATH": str(ROOT), "NO_PROXY": "127.0.0.1"} | env
        with self.log.open("ab") as log_file:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log_file, stderr=log_file, env=environment
            )

    def wait_until_ready(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 400
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), opener.open(self.url + path, timeout=10):
                return self
            time.sleep(0.2)
        raise RuntimeError(f"{self.process.args} did not start:\n{self.log.read_text()[-3000:]}")

    def stop(self):
        if self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(60)
            except subprocess.TimeoutExpired:
                for process in [*psutil.Process(self.process.pid).children(), self.process]:
                    process.kill()
                self.process.wait()


@contextmanager
def run_service(command, log, env=(), port=None):
    """Run `command` with `--port PORT` appended, and stop it on exit."""
    port = port or find_free_port()
    service_process = ServiceProcess([*command, "--port", port], port, log, dict(env))
    try:
        yield service_process
    finally:
        service_process.stop()


def run_treeshot(log, *flags, real_encoder=False, **settings):
    entry = ["-m", "treeshot"] if real_encoder else [COLOUR_ENCODER_SCRIPT]
    return run_service([sys.executable, *entry, "serve", *flags], log, build_environment(settings))


def run_gateway(directory, config, version="latest", **settings):
    """Start the LiteLLM gateway of `version`, one of GATEWAY_VERSIONS, from its own environment."""
    executable = ROOT / ".venv" / f"gateway-{version}" / "bin" / "litellm"
    if not executable.exists():
        raise FileNotFoundError(f"{executable} does not exist; `./run test` installs it")
    path = Path(directory, "gateway.yaml")
    path.write_text(json.dumps(config))
    command = [executable, "--config", path, "--host", "127.0.0.1"]
    env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION", "LITELLM_TELEMETRY": "False"}
    env["LITELLM_MASTER_KEY"] = MASTER_KEY
    env["PYTHONDONTWRITEBYTECODE"] = ""  # uv installs no bytecode, and LiteLLM is slow to compile
    return run_service(command, path.with_suffix(".log"), env | build_environment(settings))


def build_environment(settings):
    return {f"TREESHOT_{name.upper()}": str(value) for name, value in settings.items()}


def run_mock_model(log, port=None):
    return run_service([sys.executable, Path(__file__).with_name("mock_model.py")], log, port=port)


class ExternalPostgres:
    """A server that treeshot does not manage, on a port that stays the same across restarts."""

    def __init__(self, directory):
        self.cluster = Path(directory, "cluster")
        self.port = find_free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.cluster.mkdir(0o700)
        self._start_program(
            "initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"
        ).wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def start(self):
        self.process = self._start_program(
            "postgres", "-F", "-k", "", "-h", "127.0.0.1", "-p", str(self.port)
        )
        while pq.PGconn.ping(self.url.encode()) != pq.Ping.OK:
            assert self.process.poll() is None, "Postgres did not start"
            time.sleep(0.1)
        return self

    def kill(self):
        self.process.send_signal(signal.SIGSTOP)  # so that it starts no backend meanwhile
        for backend in psutil.Process(self.process.pid).children():
            backend.kill()
        self.process.kill()
        self.process.wait()

    def _start_program(self, name, *arguments):
        command = [
            *_build_unprivileged_prefix(self.cluster),
            get_executable_path(name),
            "-D",
            self.cluster,
            *arguments,
        ]
        return subprocess.Popen(command, cwd="/", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
