"""What set-up refuses. It makes the environment that the other tests run in, which tests the rest of it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def set_up(tmp_path):
    if not (ROOT / ".uv").exists():
        pytest.skip("`make` has not installed uv in this checkout")
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "constraints.txt", tmp_path)
    (tmp_path / ".uv").symlink_to(ROOT / ".uv")
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "mine.txt").touch()

    def run(version):
        (tmp_path / ".python-version").write_text(version)
        environment = os.environ | {"VENV": ".venv", "UV_PYTHON_DOWNLOADS": "never"}
        result = subprocess.run(
            [tmp_path / "scripts/setup.sh"], env=environment, capture_output=True, text=True
        )
        assert result.returncode == 2 and (tmp_path / ".venv" / "mine.txt").exists()
        return result.stderr

    return run


def test_with_no_such_python_and_none_to_fetch_it_says_how_to_get_one(set_up):
    assert "pyenv install 3.99" in set_up("3.99")


def test_a_folder_that_is_no_environment_is_not_replaced(set_up):
    assert "is not a virtual environment" in set_up((ROOT / ".python-version").read_text())
