import json
import os
import queue
import re
import time
import urllib.request
from pathlib import Path

import pytest

from deepcontrol.runs import telemetry as module
from deepcontrol.runs.telemetry import require_loggers, telemetry
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import UserError

GRAFANA = Path(__file__).parents[2] / "deploy/grafana.json"


def scrape(run, count):
    """The run's samples on Ray's Prometheus endpoint, once there are this many."""
    import ray
    from prometheus_client.parser import text_string_to_metric_families

    (node,) = ray.nodes()
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    request = urllib.request.Request(f"http://127.0.0.1:{node['MetricsExportPort']}/metrics", headers=headers)
    for _ in range(120):
        with urllib.request.urlopen(request) as response:
            families = text_string_to_metric_families(response.read().decode())
        found = {s.name: s.value for family in families for s in family.samples if s.labels.get("run") == run}
        if len(found) >= count:
            return found
        time.sleep(0.5)
    pytest.fail(f"Only these were exported: {found}")


@pytest.fixture(scope="module")
def exported(smoke_run, tmp_path_factory):
    """A real run's last row, with any blanks filled, and what Prometheus reads while it is the latest."""
    folder = tmp_path_factory.mktemp("watched")
    row = {name: 0.5 if value is None else value for name, value in smoke_run.read_metrics()[-1].items()}
    with telemetry(load_settings(), folder, 1) as record:
        record({"step": 0, "unknown": 1.0})
        record(row | {"unknown": None})
        return row, scrape(folder.name, len(row))


def test_prometheus_reads_every_metric_of_the_last_step(exported):
    row, samples = exported
    assert samples == pytest.approx({f"ray_deepcontrol_{name}": value for name, value in row.items()})


def test_gauges_are_set_again_during_a_long_step_so_that_ray_keeps_them(ray_cluster, tmp_path, monkeypatch):
    values = queue.Queue()
    monkeypatch.setattr("ray.util.metrics.Gauge.set", lambda self, value, tags: values.put(value))
    monkeypatch.setattr(module, "REFRESH_SECONDS", 0.01)
    with telemetry(load_settings(), tmp_path, 1) as record:
        record({"step": 7})
        assert [values.get(timeout=60) for _ in range(3)] == [7, 7, 7]


def test_every_grafana_query_names_an_exported_metric(exported):
    dashboard = json.loads(GRAFANA.read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [v["query"] for v in dashboard["templating"]["list"] if v["type"] == "query"]
    names = [re.search(r"\((\w+)[{,]", query)[1] for query in queries]
    assert names and set(names) <= set(exported[1])


def log_a_run_that_resumes(settings, folder):
    """It crashes after step 3, with a checkpoint of step 1."""
    for first, rewards in (1, [0.25, 9.0, 9.0]), (2, [0.5, 0.75]):
        with telemetry(settings, folder, first) as record:
            for step, reward in enumerate(rewards, first):
                record({"step": step, "reward": reward, "compliance": None})


def test_tensorboard_shows_each_step_once_after_a_resume(ray_cluster, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log_a_run_that_resumes(load_settings(None, ["log.tensorboard=true"]), tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Tags()["scalars"] == ["reward"]
    assert [(event.step, event.value) for event in events.Scalars("reward")] == [
        (1, 0.25),
        (2, 0.5),
        (3, 0.75),
    ]


def test_wandb_continues_one_run_after_a_resume(ray_cluster, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    import wandb

    try:
        log_a_run_that_resumes(load_settings(None, ["log.wandb=trials"]), tmp_path)
    finally:
        wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(tmp_path / 'wandb-id').read_text()}.wandb"}
    logged = b"".join(file.read_bytes() for file in files)
    assert all(text in logged for text in (b"trials", b"reward", b"0.75")) and b'"compliance"' not in logged


def test_a_missing_logger_is_named(monkeypatch):
    monkeypatch.setattr(module, "find_spec", lambda name: None)
    require_loggers(load_settings())
    with pytest.raises(UserError, match="pip install wandb"):
        require_loggers(load_settings(None, ["log.wandb=trials"]))
