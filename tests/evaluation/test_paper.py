import re
from pathlib import Path

import pytest

from deepcontrol.shipped import find_config
from deepcontrol_core.config import load_settings

PAGE = Path(__file__).parents[2] / "docs" / "paper.md"


@pytest.mark.parametrize("config", ["paper-3b", "paper-7b"])
def test_every_comparison_in_the_docs_is_a_valid_run_of_its_own(config):
    rows = re.findall(r"^\| `[\w-]+` \| .+ \| `(.+)` \|$", PAGE.read_text(), re.MULTILINE)
    assert len({load_settings(find_config(config), row.split()) for row in rows}) == len(rows) == 9
