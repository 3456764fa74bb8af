"""Sends each step's metrics to Ray's Prometheus endpoint, and to TensorBoard and Weights & Biases."""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from deepcontrol_core.errors import UserError
from deepcontrol_core.files import replace_text
from deepcontrol_core.settings import Settings

Record = Callable[[dict[str, Any]], None]
REFRESH_SECONDS = 1.0


def require_loggers(settings: Settings) -> None:
    if settings.log.wandb and not find_spec("wandb"):
        raise UserError("log.wandb needs a package that is not installed. Run: pip install wandb")


@contextmanager
def telemetry(settings: Settings, folder: Path, first_step: int) -> Iterator[Record]:
    """Yields a function that takes a step's row. `first_step` is the first that this start will log."""
    require_loggers(settings)
    with ExitStack() as stack:
        sinks = [stack.enter_context(_gauges(folder.name))]
        if settings.log.tensorboard:
            sinks.append(stack.enter_context(_tensorboard(folder, first_step)))
        if settings.log.wandb:
            sinks.append(stack.enter_context(_wandb(settings, folder)))

        def record(row: dict[str, Any]) -> None:
            for sink in sinks:
                sink(row)

        yield record


@contextmanager
def _gauges(run: str) -> Iterator[Record]:
    """Prometheus sees the metric `reward` as `ray_deepcontrol_reward{run="..."}`."""
    from ray.util.metrics import Gauge

    latest: dict[str, Any] = {}
    gauges: dict[str, Gauge] = {}
    ended = threading.Event()

    def publish() -> None:
        # Ray forgets a gauge that has not been set for about 20 s, and a step may take minutes.
        while not ended.wait(REFRESH_SECONDS):
            for name, value in latest.copy().items():
                if name not in gauges:
                    gauges[name] = Gauge(f"deepcontrol_{name}", f"The last step's {name}.", ("run",))
                gauges[name].set(math.nan if value is None else float(value), {"run": run})  # NaN is a gap

    publisher = threading.Thread(target=publish, name="gauges", daemon=True)
    publisher.start()
    try:
        yield latest.update
    finally:
        ended.set()
        publisher.join()


@contextmanager
def _tensorboard(folder: Path, first_step: int) -> Iterator[Record]:
    from tensorboardX import SummaryWriter

    suffix = f".{time.time_ns()}"  # files are named by the second, and one would overwrite another
    # `purge_step` hides what a crashed start logged after its last checkpoint.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=first_step, filename_suffix=suffix) as writer:

        def record(row: dict[str, Any]) -> None:
            for name, value in row.items():
                if value is not None and name != "step":
                    writer.add_scalar(name, value, row["step"])
            writer.flush()

        yield record


@contextmanager
def _wandb(settings: Settings, folder: Path) -> Iterator[Record]:
    import wandb

    identity = folder / "wandb-id"
    if not identity.exists():
        replace_text(identity, secrets.token_hex(8))
    try:
        run = wandb.init(
            project=settings.log.wandb,
            name=folder.name,
            id=identity.read_text(),
            resume="allow",
            dir=folder,
            config=asdict(settings),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise UserError(f"log.wandb: {error} Set WANDB_API_KEY, or WANDB_MODE=offline.") from None
    with run:
        # W&B drops rows whose own step goes back, as it does after a resume, so ours is the x axis.
        run.define_metric("*", step_metric="step")
        yield lambda row: run.log({name: value for name, value in row.items() if value is not None})
