"""Joins the Ray cluster that `RAY_ADDRESS` names, or starts a private one on loopback."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import psutil

from deepcontrol.console import say
from deepcontrol_core.errors import UserError

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a Serve thread that outlives our cluster starts a plain one
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # once Serve has been used, its handlers abort one new daemon in seventy
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # or torch pays a page fault for every 4 kB of every large tensor
# Left alone, Ray, vLLM, gloo and NCCL each pick the machine's outward address and listen on it.
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def is_private() -> bool:
    """Whether this process starts its own cluster, which then ends with it."""
    return os.environ.get("RAY_ADDRESS", "local") == "local"


def is_absent() -> bool:
    """Whether there is no cluster to join, and none has been started."""
    return is_private() and not ("ray" in sys.modules and sys.modules["ray"].is_initialized())


def require_for(address: str | None) -> bool:
    """Whether a retriever's address is a Serve application's name. Without a cluster, one is refused."""
    is_name = bool(address) and set(address or "").isdisjoint(":/")
    if is_name and is_absent():
        raise UserError(
            f"retrieval.address names the Serve application {address!r}, which needs a running cluster. "
            "Submit the job to one, give a URL, or set retrieval.address=null and retrieval.index."
        )
    return is_name


def prepare_environment() -> None:
    for name, value in (QUIET | HUGE_PAGES).items():
        os.environ.setdefault(name, value)
    if is_private():
        os.environ.update(LOOPBACK)
        if "ray" in sys.modules:  # it read these two on import
            from ray._private import auto_init_hook, ray_constants

            auto_init_hook.enable_auto_connect = ray_constants.ENABLE_RAY_CLUSTER = False


@contextlib.contextmanager
def connect() -> Iterator[None]:
    """Ray, for the length of the block. Inside another such block, it is the same connection."""
    prepare_environment()
    import ray

    if ray.is_initialized():
        yield
    elif is_private():
        with _removing_session(), _private_cluster():
            yield
    else:
        try:
            _init()
        except Exception as error:  # Ray raises another type for each kind of bad address
            raise UserError(
                f"Cannot join the cluster that RAY_ADDRESS names ({str(error).partition('. ')[0]}). "
                "Set it to `auto` or to a running head's HOST:PORT, or unset it to run on this machine."
            ) from None
        try:
            yield
        finally:
            _disconnect()


def _init(**options: Any) -> None:
    """Keeps Ray from taking over SIGTERM, on which its handlers would exit at once or abort."""
    from unittest.mock import patch

    import ray

    with (
        patch("ray._private.utils.set_sigterm_handler"),
        patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        ray.init(logging_level=logging.ERROR, **options)


def _disconnect() -> None:
    import ray

    # Serve's handles keep reporting from a thread of their own. `serve.shutdown` would end them too, but
    # with every application on the cluster.
    if (context := sys.modules.get("ray.serve.context")) and context._global_client:
        context._global_client.shutdown_cached_handles()
        context._disconnect()  # Serve tells clusters apart by job id, and every private one has the same
    ray.shutdown()


@contextlib.contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """For the Ray that starts in this block, which must live until a run is saved.

    `timeout`, systemd and Slurm signal every process. Children inherit the mask.
    """
    from ray._private import worker

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
        for daemon in chain(*worker._global_node.all_processes.values()):
            daemon.process.terminate = daemon.process.kill  # or `ray.shutdown` waits a second for each
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def _removing_session() -> Iterator[None]:
    """Removes the folder of the Ray that runs in this block, unless its logs may explain a failure."""
    from ray._common.utils import get_default_ray_temp_dir

    root, pattern = Path(get_default_ray_temp_dir()), f"session_*_{os.getpid()}"
    earlier, has_failed = set(root.glob(pattern)), False
    try:
        yield
    except Exception as error:
        has_failed = not isinstance(error, UserError)
        raise
    finally:
        if session := min(set(root.glob(pattern)) - earlier, default=None):
            if has_failed:
                say(f"Ray's logs are in {session / 'logs'}.")
            else:
                shutil.rmtree(session, ignore_errors=True)
                with contextlib.suppress(OSError):
                    if (root / "session_latest").readlink() == session:
                        (root / "session_latest").unlink()


@contextlib.contextmanager
def _private_cluster() -> Iterator[None]:
    say("Starting Ray on this machine.")
    real_home = str(Path.home())
    others = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory(prefix="deepcontrol-home-") as home:
        # Without this file in its home, Ray's dashboard process asks the cloud metadata address where it
        # is, even with usage statistics off. Ray's daemons get a scratch home; workers get the real one.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        # With two homes, a token file would be found by only some of the processes.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        workers = {"env_vars": {"HOME": real_home}}
        try:
            os.environ["HOME"] = home
            try:
                with _deaf_to_sigterm():
                    _init(address="local", include_dashboard=False, runtime_env=workers)
            finally:
                os.environ["HOME"] = real_home
            yield
        finally:
            # An engine's own subprocesses would outlive `ray.shutdown`.
            started = set(psutil.Process().children(recursive=True)) - others
            try:
                _disconnect()
            finally:
                for process in started:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
