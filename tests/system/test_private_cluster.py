"""The command as a user runs it, on vLLM, traced, in a network namespace that has no way out."""

import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest

from deepcontrol.cluster import connection
from deepcontrol.runs.folder import RunFolder

CAN_RUN = all(map(shutil.which, ("strace", "unshare", "ip"))) and find_spec("vllm")
# An outward-looking interface, so that whatever would pick one can.
NETWORK = (
    "ip link set lo up && ip link add near type veth peer name far"
    " && ip addr add 192.0.2.2/24 dev near && ip link set near up && ip link set far up"
)
LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def listeners(pid):
    """Each listening address in that process's network namespace, and who holds it."""
    table = subprocess.check_output(
        ["nsenter", "-t", str(pid), "-U", "-n", "--preserve-credentials", "ss", "-Hltnp"], text=True
    )
    return {row.split()[3]: row.split()[-1] for row in table.splitlines()}


@pytest.mark.vllm
@pytest.mark.skipif(not CAN_RUN and not os.environ.get("CI"), reason="needs Linux, strace, iproute2 and vLLM")
def test_it_stays_on_loopback_and_ctrl_c_saves_and_leaves_nothing(smoke_run, tmp_path):
    home, out, trace = tmp_path / "home", RunFolder(tmp_path / "run"), tmp_path / "trace"
    home.mkdir()
    shutil.copytree(smoke_run.path, out.path)
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith("RAY_") and k not in connection.LOOPBACK
    }
    overrides = (
        "rollout.engine=vllm",
        "rollout.deterministic=false",
        "train.steps=999",
        "train.checkpoint_every=999",
    )
    command = [
        *("unshare", "--map-root-user", "--net", "sh", "-c", f'{NETWORK} && exec "$@"', "-"),
        *(
            "strace",
            "-f",
            "--seccomp-bpf",
            "-e",
            "trace=connect,sendto,sendmmsg",
            "-e",
            "signal=none",
            "-o",
            trace,
        ),
        *(sys.executable, "-m", "deepcontrol", "train", "smoke", *overrides, "--out", out.path),
    ]
    job = subprocess.Popen(
        command,
        env=environment | {"HOME": str(home)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    log, started = "", []
    try:
        for line in job.stderr:
            log += line
            if line.startswith("Step 8/"):
                started = psutil.Process(job.pid).children(recursive=True)
                listening = listeners(job.pid)
                os.killpg(job.pid, signal.SIGINT)
                break
        log += job.communicate(timeout=120)[1]  # strace ends only when every process has
    finally:
        for process in psutil.wait_procs(started, timeout=1)[1]:
            process.kill()
        job.kill()

    assert job.returncode == 130 and len(started) > 8 and "Traceback" not in log, log
    rows = out.read_metrics()
    assert out.checkpoints(out.settings()).saved()[-1].step == rows[-1]["step"] >= 8
    assert all(row["logprob_gap"] < 1e-4 for row in rows)
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses and addresses <= LOOPBACK
    assert listening and {address.rpartition(":")[0].strip("[]") for address in listening} <= LOOPBACK, (
        listening
    )
    assert not [path for path in home.iterdir() if "ray" in path.name]
