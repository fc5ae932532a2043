"""Jobs run in child processes, within the limits of their tier."""

import asyncio
import os
import subprocess
import sys

import pytest

from treeshot.errors import TreeshotError
from treeshot.isolation import worker_processes
from treeshot.isolation.payload import Payload

MB = 2**20


async def run_expression(expression):
    """Evaluate `expression` in a worker process."""
    return await worker_processes.run_job(eval, Payload.from_bytes(expression.encode()))


async def test_run_job_small_input_runs_in_another_process_at_normal_priority():
    assert await run_expression("os.getpid()") != os.getpid()
    assert await run_expression("_current_tier.name, os.nice(0)") == ("small", os.nice(0))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
async def test_run_job_memory_limit_exceeded_moves_up_and_finally_raises():
    assert await run_expression(f"len(bytes({100 * MB})) and _current_tier.name") == "medium"
    assert await run_expression(f"len(bytes({300 * MB})) and _current_tier.name") == "large"
    with pytest.raises(worker_processes.ResourceLimitExceeded, match="576 MB"):
        await run_expression(f"len(bytes({600 * MB}))")


async def test_run_job_cpu_limit_exceeded_moves_up():
    spin_in_small_tier = "all(_current_tier.name == 'small' for _ in iter(int, 1)) or _current_tier.name"
    assert await run_expression(spin_in_small_tier) == "medium"


async def test_run_job_process_exits_fails_only_that_job():
    with pytest.raises(TreeshotError, match="exited"):
        await run_expression("os._exit(1)")
    assert await asyncio.gather(*(run_expression("1 + 1") for _ in range(4))) == [2] * 4


def test_run_job_after_fork_with_printing_sitecustomize_succeeds(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('start-up message', flush=True)")
    script = """
import asyncio, os, psutil
from treeshot.isolation.payload import Payload
from treeshot.isolation.worker_processes import run_job, stop_workers

def run_test_job():
    return asyncio.run(asyncio.wait_for(run_job(len, Payload.from_bytes(b"abc")), 30))

assert run_test_job() == 3
if not os.fork():
    os._exit(run_test_job())
assert os.waitstatus_to_exitcode(os.wait()[1]) == run_test_job() == 3
stop_workers()
assert not psutil.Process().children()
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], env=environment, check=True, timeout=120)
