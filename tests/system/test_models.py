import shutil

import pytest
from transformers import AutoConfig

from deepcontrol.cluster.layout import plan_layout
from deepcontrol.models import require_trainable, with_checked_model
from deepcontrol.training.check import describe_layout
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import ProtocolSettings, Settings
from learner.memory import plan_memory
from tests.families import make_family


@pytest.mark.parametrize(
    ("family", "reason"), [("t5", "an encoder and a decoder"), ("bert", "an encoder,"), ("vit", "a head")]
)
def test_other_kinds_of_model_are_refused_by_their_config(family, reason, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=rf"\({family}\) is no causal language model: .*{reason}"):
        with_checked_model(Settings(str(tmp_path)))


@pytest.mark.parametrize("method", ["awq", "mxfp4"])
def test_quantised_weights_are_refused_for_training(method, tmp_path):
    AutoConfig.for_model("llama", quantization_config={"quant_method": method}).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=rf"quantised \({method}\)"):
        require_trainable(str(tmp_path))


def test_a_run_says_which_path_it_takes(tiny_model, tmp_path):
    def said(model):
        layout = plan_layout(Settings(model), 0, 2)
        return describe_layout(layout, plan_memory(layout.settings, 1, 1e10))

    assert "shares their prompt. The engine batches requests." in said(tiny_model)
    text = said(make_family(tmp_path, "bloom"))
    assert (
        "each episode alone" in text
        and "attention code of its own" in text
        and "one request at a time" in text
    )


def test_a_model_that_needs_its_own_code_is_refused_without_a_prompt(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    with pytest.raises(UserError, match="custom code"):
        with_checked_model(Settings(str(tmp_path)))


@pytest.mark.parametrize(("episode_tokens", "warns"), [(640, True), (2048, False)])
def test_a_budget_that_leaves_no_room_for_guidance_is_warned_of(tiny_model, capsys, episode_tokens, warns):
    with_checked_model(Settings(tiny_model, protocol=ProtocolSettings(episode_tokens=episode_tokens)))
    assert ("get no guidance" in capsys.readouterr().err) == warns
