from pathlib import Path

import pytest

from deepcontrol.shipped import CONFIGS
from deepcontrol_core.config import load_settings, reference, to_yaml
from deepcontrol_core.errors import UserError


@pytest.mark.parametrize("path", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_load_and_round_trip(path, tmp_path):
    settings = load_settings(path)
    (tmp_path / "again.yaml").write_text(to_yaml(settings))
    assert load_settings(tmp_path / "again.yaml") == settings


@pytest.mark.parametrize("name", ["paper-3b", "paper-7b"])
def test_paper_configs_keep_the_papers_values(name):
    settings = load_settings(CONFIGS / f"{name}.yaml")
    control = settings.control
    assert (control.neighbours, control.calibrate, control.trace_tokens, control.rho) == (5, False, 128, 0.5)
    assert (control.stop_below, control.stop_window, control.continue_above) == (0.2, 2, 0.3)
    assert settings.warm_start.episodes == 0


def test_overrides_win_and_take_their_settings_type(tmp_path):
    (path := tmp_path / "c.yaml").write_text("learner:\n  lr: 1e-3\ncontrol:\ntrain: {steps: 4}\n")
    overrides = ["train.steps=9", "data.train=a.jsonl", "control.schedule=[1, 0]"]
    settings = load_settings(path, [*overrides, "protocol.templates.prompt=Q: {question} # [x]"])
    assert (settings.learner.lr, settings.train.steps) == (1e-3, 9)
    assert (settings.data.train, settings.control.schedule) == (("a.jsonl",), (1.0, 0.0))
    assert settings.protocol.templates.prompt == "Q: {question} # [x]"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learner.critc_lr=1", "Did you mean learner.critic_lr"),
        ("steps=3", "Did you mean train.steps"),
        ("learner.steps=3", "Did you mean train.steps"),
        ("train=3", "is a section"),
        ("train.steps", "key=value"),
        ("train.steps=0", "train.steps is 0. Input should be greater"),
        ("train.steps=many", "valid integer"),
        ("train.steps=yes", "train.steps is True"),
        ("learner.lr=.inf", "finite"),
        ("rollout.engine=sglang", "'vllm'"),
        ("control.schedule=[2]", "from 0 to 1"),
        ("control.schedule=[]", "at least 1"),
        ("learner.algorithm=grpo", "train.samples"),
        ("protocol.templates.prompt=Answer.", "{question}"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_settings(None, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  stepz: 1\n", "c.yaml: there is no setting train.stepz. Did you mean train.steps"),
        ("train: {steps: 1}\ntrain: {keep: 1}\n", "'train' stands twice"),
        ("train: [", "not valid YAML"),
        ("- a\n", "settings by name"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings(tmp_path / "c.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("seed: 3\r\ntrain:\r\n  steps: 2\r\n".encode(encoding))
    assert load_settings(tmp_path / "c.yaml") == load_settings(None, ["seed=3", "train.steps=2"])


def test_the_settings_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text() == reference(), "Run: deepcontrol settings > docs/settings.md"
