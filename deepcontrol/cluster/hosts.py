"""Reads what each machine has installed, and refuses one that cannot train on its GPUs."""

import ctypes
import os
import platform
import runpy
import shutil
import subprocess
import sysconfig
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import psutil

from deepcontrol.cluster import connection, machines
from deepcontrol_core.errors import UserError

PACKAGES = ("deepcontrol", "torch", "vllm", "transformers", "peft", "ray", "triton", "faiss-cpu", "faiss-gpu")
FIRST_DRIVER = {"12": "R525", "13": "R580"}  # for each major version of CUDA
ANSWER_SECONDS = 120


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    memory: float | None  # bytes; unknown where the GPU is partitioned or shares the host's memory
    free: float | None


@dataclass(frozen=True)
class Host:
    """The facts about one machine. They hold no path or name, so that they can go in a bug report."""

    address: str
    offers_gpus: bool  # to rollout workers or learner ranks
    system: str
    versions: dict[str, str]
    gpus: list[Gpu]
    driver_cuda: int | None  # the newest major version of CUDA that the driver runs
    torch_cuda: str | None  # the version that torch was built for
    compiler: str | None
    has_headers: bool  # whether the compiler can read Python.h
    memory: float  # bytes
    free_disk: float  # bytes, in the temporary directory

    @property
    def driver_problem(self) -> str | None:
        if not self.torch_cuda:
            return "torch is a CPU build. Install deepcontrol[gpu] in a new environment."
        major = self.torch_cuda.partition(".")[0]
        if (self.driver_cuda or 0) >= int(major):
            return None
        found = f"runs only CUDA {self.driver_cuda}" if self.driver_cuda else "is missing (libcuda.so.1)"
        return (
            f"The NVIDIA driver {found}, but torch is built for CUDA {self.torch_cuda}. "
            f"Install driver {FIRST_DRIVER.get(major, f'for CUDA {major}')} or later."
        )

    @property
    def compiler_problem(self) -> str | None:
        if not self.compiler:
            return "There is no C compiler, which GPU kernels need. Run `apt install gcc`, or set CC to one."
        if not self.has_headers:
            python = self.versions["python"].rpartition(".")[0]
            return (
                f"{self.compiler} cannot compile Python.h, which GPU kernels need. "
                f"Run `apt install libc6-dev python{python}-dev`, or use a Python from uv."
            )
        return None


def require_gpu_toolchain() -> None:
    """Refuses a driver that is too old, or a missing compiler or Python.h, where GPUs would be used."""
    for host in survey(only_gpus=True):
        if problems := [problem for problem in (host.driver_problem, host.compiler_problem) if problem]:
            raise UserError(f"On {host.address}: {' '.join(problems)} To do without GPUs, set device=cpu.")


def smallest_gpu() -> float | None:
    """Returns the bytes of the smallest GPU that is running and may be trained on, if any."""
    return min(
        (gpu.memory for host in survey(only_gpus=True) for gpu in host.gpus if gpu.memory), default=None
    )


def survey(only_gpus: bool = False) -> list[Host]:
    """Returns the facts about each running machine of the cluster or, with no cluster, about this one."""
    if connection.is_absent():
        offers_gpus = bool(_driver_cuda() and machines.running_machines()[0].gpus)  # torch is slow to import
        return [inspect_host("this machine", offers_gpus)] if offers_gpus or not only_gpus else []
    import ray

    look, tasks = ray.remote(num_cpus=0)(inspect_host), []
    for node in ray.nodes():
        offers_gpus = bool(node["Resources"].get("GPU")) and node["Labels"].get(machines.ROLE) != "retrieval"
        if node["Alive"] and (offers_gpus or not only_gpus):
            there = look.options(label_selector={"ray.io/node-id": node["NodeID"]})
            tasks.append(there.remote(node["NodeManagerAddress"], offers_gpus))
    try:
        return ray.get(tasks, timeout=ANSWER_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise UserError(f"A machine did not answer within {ANSWER_SECONDS} s. See `ray status`.") from None


def inspect_host(address: str, offers_gpus: bool) -> Host:
    """Reads this machine's facts, without importing torch or taking any GPU memory."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            if find_spec(package):  # a folder on the path, as a job's working directory is
                versions[package] = "unknown"
    torch = find_spec("torch")
    build = runpy.run_path(str(Path(torch.origin).with_name("version.py"))) if torch and torch.origin else {}
    # Triton builds its launchers with this compiler and these headers.
    compiler = shutil.which(os.environ.get("CC") or ("gcc" if shutil.which("gcc") else "clang"))
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    compile_only = [f"-I{sysconfig.get_path('include', scheme)}", "-include", "Python.h", "-fsyntax-only"]
    return Host(
        address=address,
        offers_gpus=offers_gpus,
        system=platform.platform(),
        versions=versions,
        gpus=_gpus(),
        driver_cuda=_driver_cuda(),
        torch_cuda=build.get("cuda"),
        compiler=compiler and Path(compiler).name,
        has_headers=compiler is not None and _output(compiler, *compile_only, "-xc", os.devnull) is not None,
        memory=psutil.virtual_memory().total,
        free_disk=shutil.disk_usage(tempfile.gettempdir()).free,
    )


def _driver_cuda() -> int | None:
    """Asks the library that torch will load, so that NVIDIA's forward-compatibility package counts."""
    number = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000 or None


def _gpus() -> list[Gpu]:
    query = "--query-gpu=name,driver_version,memory.total,memory.free"
    lines = (_output("nvidia-smi", query, "--format=csv,noheader,nounits") or "").splitlines()
    return [
        Gpu(row[0], row[1], *(int(size) * 2**20 if size.isdigit() else None for size in row[2:]))
        for line in lines
        if len(row := line.split(", ")) == 4
    ]


def _output(*command: str) -> str | None:
    """Returns what a program prints, or None if it is missing, fails or hangs."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except OSError, subprocess.SubprocessError:
        return None
