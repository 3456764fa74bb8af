import shutil

import pytest
from transformers import AutoConfig

from deepcontrol.models import with_checked_model
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import ProtocolSettings, Settings


@pytest.mark.parametrize(
    "family", ["mamba", "gemma2", "qwen3_next", "gpt_oss", "jamba", "bloom", "nemotron", "t5"]
)
def test_other_architectures_are_refused_by_name(family, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=rf"\({family}\)"):
        with_checked_model(Settings(str(tmp_path)))


def test_a_model_that_needs_its_own_code_is_refused_without_a_prompt(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    with pytest.raises(UserError, match="custom code"):
        with_checked_model(Settings(str(tmp_path)))


@pytest.mark.parametrize(("episode_tokens", "warns"), [(640, True), (2048, False)])
def test_a_budget_that_leaves_no_room_for_guidance_is_warned_of(tiny_model, capsys, episode_tokens, warns):
    with_checked_model(Settings(tiny_model, protocol=ProtocolSettings(episode_tokens=episode_tokens)))
    assert ("get no guidance" in capsys.readouterr().err) == warns
