"""A real SGLang server for tests marked `sglang`: the one at SGLANG_URL, or else one started on the CPU."""

import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL

import pytest

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCRIPT = Path(__file__).parents[2] / "scripts" / "sglang-cpu"


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_ready(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/v1/models", timeout=5) as response:
        return b'"id"' in response.read()


@contextmanager
def _run_server(command, log_path):
    url = f"http://127.0.0.1:{(port := _find_free_port())}"
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdout=log_file, stderr=log_file, start_new_session=True
        )
    try:
        while not _is_ready(url):
            assert process.poll() is None, log_path.read_text()[-4000:]
            time.sleep(2)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, SIGKILL)
        process.wait()


@pytest.fixture(scope="session")
def sglang(tmp_path_factory):
    """The server's URL. A server at SGLANG_URL must serve MODEL in float32, with one tile per image."""
    if url := os.environ.get("SGLANG_URL"):
        yield url
        return
    with _run_server([SCRIPT, "--model", MODEL], tmp_path_factory.mktemp("sglang") / "log") as url:
        yield url


@pytest.fixture(scope="session")
def sglang_router(sglang, tmp_path_factory):
    command = [SCRIPT, "--router", sglang, "--prometheus-port", str(_find_free_port())]
    with _run_server(command, tmp_path_factory.mktemp("router") / "log") as url:
        yield url


@pytest.fixture
def sglang_native(tmp_path):
    """A text model that SGLang implements natively. SmolVLM uses the fallback, which has no prefix cache."""
    with _run_server([SCRIPT, "--model", "HuggingFaceTB/SmolLM2-135M-Instruct"], tmp_path / "log") as url:
        yield url
