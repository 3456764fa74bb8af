"""What Ctrl-C and SIGTERM do to a command, whatever it is doing."""

import asyncio
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from ray._common.utils import get_default_ray_temp_dir

SAVES_ON_STOP = """
async def work():
    with stopping.time_to_save():
        try:
            print("ready", file=sys.stderr)
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(SECONDS)
            print("saved", file=sys.stderr)
stopping.run(work())
"""
STUCK_IN_NATIVE_CODE = """
subprocess.Popen(["sleep", "60"])
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
libc.pthread_mutex_lock(mutex)
print("ready", file=sys.stderr)
libc.pthread_mutex_lock(mutex)
"""


@contextmanager
def started(*arguments, until):
    """Yields a Python process once it has said `until`."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert any(line.startswith(until) for line in process.stderr)
            yield process
        finally:
            process.kill()


def script(body):
    head = "import asyncio, ctypes, subprocess, sys; from deepcontrol import stopping"
    limits = "stopping.DEADLINE_SECONDS = stopping.REPEAT_SECONDS = 0.5"
    return started("-c", f"{head}; {limits}; stopping.handle_signals(){body}", until="ready")


@pytest.mark.parametrize(("number", "pause"), [("SIGTERM", 0.002), ("SIGTERM", 0.6), ("SIGINT", 0.002)])
def test_a_repeated_signal_is_one_request_to_stop(number, pause):
    with script(SAVES_ON_STOP.replace("SECONDS", "0.9")) as process:
        for _ in range(2):
            process.send_signal(signal.Signals[number])
            time.sleep(pause)
        assert process.stderr.readline() == "saved\n"


def test_a_later_ctrl_c_stops_at_once():
    with script(SAVES_ON_STOP.replace("SECONDS", "60")) as process:
        process.terminate()
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert "saved" not in process.communicate(timeout=10)[1].splitlines()


def test_a_command_that_is_stuck_is_ended_with_its_children():
    with script(STUCK_IN_NATIVE_CODE) as process:
        time.sleep(0.2)
        process.terminate()
        # The pipe closes only when the child has ended too.
        assert "Stopped by force" in process.communicate(timeout=10)[1] and process.returncode == 130


def test_a_serve_call_that_outlives_its_cluster_starts_no_other(monkeypatch):
    import ray
    from ray import serve

    from deepcontrol.cluster import background

    starts = []
    monkeypatch.setattr(ray, "init", lambda **options: starts.append(options))
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr("ray.serve.context._global_client", None)
    monkeypatch.setattr(background, "_guard_ray_init", background._guard_ray_init.__wrapped__)

    async def call():
        await background.in_background(serve.status)

    with pytest.raises(RuntimeError, match="has ended"):
        asyncio.run(call())
    ray.init(address="mine")
    assert starts == [{"address": "mine"}]


def test_a_signal_while_the_actors_start_ends_the_command_and_leaves_nothing(tmp_path):
    command = "-m", "deepcontrol", "train", "smoke", "--out", tmp_path / "run"
    with started(*command, until="Starting the actors") as process:
        time.sleep(3)  # the retrieval service is being deployed by then
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        log = process.communicate(timeout=30)[1]
    assert process.returncode == 130 and log.endswith("The same command starts at step 1.\n"), log
    alive = psutil.wait_procs(children, timeout=2)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert not list(Path(get_default_ray_temp_dir()).glob(f"session_*_{process.pid}"))
