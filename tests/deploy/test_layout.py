import json

import pytest

from deepcontrol.cluster import connection, machines
from deepcontrol.cluster.layout import NO_ROLE, cluster_layout, place
from deepcontrol.cluster.machines import ROLE, Machine, spare_machines
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import UserError

HEAD = Machine(0, kind="head")
AUTOSCALING = {
    "max_workers": 3,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 0}, "max_workers": 0},
        "gpu": {"resources": {"CPU": 48, "GPU": 4}, "max_workers": 2},
        "search": {"resources": {"CPU": 16, "GPU": 1}, "max_workers": 1, "labels": {ROLE: "retrieval"}},
    },
}


def planned(running, *overrides, config=None, training=True):
    spare = spare_machines(config or {}, running)
    return place(load_settings(None, overrides), running + spare, training)


@pytest.mark.parametrize("head", [HEAD, Machine(8, kind="head")])
def test_a_job_that_finds_only_the_head_asks_for_one_gpu_machine(head):
    layout = planned([head], config=AUTOSCALING)
    assert (layout.settings.device, layout.engine.kind) == ("cuda", "vllm")
    assert (layout.workers, layout.ranks, layout.settings.rollout.colocate) == (4, 4, True)
    assert layout.worker_options["label_selector"] == layout.learner_options["label_selector"] == NO_ROLE


@pytest.mark.parametrize("running", [[HEAD], [HEAD, Machine(48, 4, 4, kind="gpu")]])
def test_a_job_may_ask_for_every_gpu_that_can_exist_and_no_more(running):
    layout = planned(running, "rollout.workers=2", "learner.ranks=6", config=AUTOSCALING)
    assert (layout.workers, layout.ranks) == (2, 6)
    with pytest.raises(UserError, match=r"3 rollout workers and 6 learner ranks .* but 8 are free"):
        planned(running, "rollout.workers=3", "learner.ranks=6", config=AUTOSCALING)


def test_the_limit_of_the_whole_cluster_counts():
    with pytest.raises(UserError, match="but 4 are free"):
        planned([HEAD], "learner.ranks=4", config=AUTOSCALING | {"max_workers": 1})


def test_busy_gpus_mean_another_machine_or_an_error_but_never_the_cpu():
    running = [HEAD, Machine(48, 4, 0, kind="gpu")]
    assert planned(running, config=AUTOSCALING).ranks == 4
    with pytest.raises(UserError, match="but 0 are free"):
        planned(running)
    assert planned(running, "device=cpu").settings.device == "cpu"


def test_one_gpu_is_shared():
    layout = planned([Machine(8, 1, 1)])
    assert layout.worker_options["num_gpus"] == layout.learner_options["num_gpus"] == 0.5


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (8, [], (8, 8, 0.5, True)),
        (8, ["train.max_staleness=1"], (2, 6, 1, False)),
        (8, ["rollout.colocate=false"], (2, 6, 1, False)),
        (8, ["rollout.workers=3"], (3, 5, 1, False)),
        (8, ["rollout.colocate=true", "learner.ranks=4"], (4, 4, 0.5, True)),
        (8, ["rollout.tensor_parallel=2"], (1, 6, 2, False)),
        (8, ["rollout.tensor_parallel=2", "learner.ranks=4"], (2, 4, 2, False)),
        (1, ["train.max_staleness=1"], (1, 1, 0.5, False)),
    ],
)
def test_gpus_are_shared_unless_the_settings_keep_them_apart(gpus, overrides, expected):
    layout = planned([Machine(64, gpus, gpus)], *overrides)
    assert (layout.workers, layout.ranks, layout.worker_options["num_gpus"], layout.engine.sleeps) == expected
    assert layout.settings.rollout.sync == "direct"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.tensor_parallel=8"], "no rollout machine has so many"),
        (["rollout.tensor_parallel=2", "rollout.colocate=true"], "GPUs of its own"),
        (["rollout.tensor_parallel=2", "rollout.engine=transformers"], "needs rollout.engine=vllm"),
        (["rollout.colocate=true", "rollout.workers=2", "learner.ranks=3"], "must be equal"),
        (["rollout.colocate=true", "rollout.workers=9"], "8 are free"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        planned([Machine(32, 4, 4), Machine(32, 4, 4)], *overrides)


def test_nothing_runs_on_a_head_with_no_cpu():
    with pytest.raises(UserError, match="No machine can run the rollout"):
        planned([HEAD])
    layout = planned([HEAD, Machine(6)])
    assert layout.worker_options["num_cpus"] > 0 and layout.learner_options["num_cpus"] > 0
    assert layout.worker_options["runtime_env"]["env_vars"]["OMP_NUM_THREADS"] == "6"


def test_roles_size_and_place_the_actors():
    running = [Machine(8, 1, 1, "retrieval"), Machine(8, 2, 2, "rollout"), Machine(8, 4, 3)]
    layout = planned(running)
    assert (layout.workers, layout.ranks) == (2, 3)
    assert layout.worker_options["label_selector"] == {ROLE: "rollout"}
    assert layout.worker_options["fallback_strategy"] == [{"label_selector": NO_ROLE}]
    assert layout.learner_options["label_selector"] == NO_ROLE
    evaluation = planned(running, training=False)
    assert (evaluation.workers, evaluation.ranks) == (2, 0)
    with pytest.raises(UserError, match=r"The rollout needs 3 GPU\(s\), but 2 are free"):
        planned(running, "rollout.workers=3")


def test_a_misspelt_role_is_refused():
    with pytest.raises(UserError, match=r"deepcontrol/role=learn\. Use one of"):
        Machine(8, role="learn")


@pytest.fixture
def launched(ray_cluster, tmp_path, monkeypatch):
    """Makes the tests' real cluster look like the head of one from `ray up`."""

    def launch(config):
        (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
        monkeypatch.setenv("HOME", str(tmp_path))
        assert machines.launch_config() == {}  # a private cluster is not the one in the file
        monkeypatch.setattr(connection, "is_private", lambda: False)

    if any(machine.gpus for machine in machines.running_machines()):
        pytest.skip("needs a head with no GPU")
    return launch


def test_the_autoscalers_limits_are_read_on_the_head(launched, capsys):
    launched(AUTOSCALING)
    assert cluster_layout(load_settings()).ranks == 4
    assert "The autoscaler has to start machines for 4 GPU(s)" in capsys.readouterr().err


def test_a_job_does_not_settle_for_the_cpu_while_machines_are_joining(launched, capsys):
    node = {"resources": {}, "min_workers": 2, "max_workers": 2}
    launched(
        {"provider": {"worker_ips": ["a", "b"]}, "head_node_type": "n", "available_node_types": {"n": node}}
    )
    with pytest.raises(UserError, match="2 of the cluster's 3 machines have not joined"):
        cluster_layout(load_settings())
    assert cluster_layout(load_settings(None, ["device=cpu"])).workers == 1
    assert "sized without them" in capsys.readouterr().err
