"""What a search shows under the evidence protocol, and what expanding a hit adds."""

import asyncio

import pytest
from typer.testing import CliRunner

from actors.chat import Chat, load_tokenizer
from actors.view import EvidenceView
from deepcontrol.cli import app
from deepcontrol_core.settings import ProtocolSettings
from retrieval_service.client import open_local
from retrieval_service.index.build import build_index

FILLER = "Nothing here is of any use to a reader who is in a hurry. " * 6
PAGE = f"""# Kettle guide

Last updated: Tuesday.

## Care

{FILLER}Descale the kettle with vinegar every month. {FILLER}

Rinse it twice afterwards.

### Filters

Replace them yearly.

## Warranty

It lasts two years.
"""


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kettle")
    (folder / "guide.md").write_text(PAGE)
    build_index([folder / "guide.md"], folder / "index", encoder="words")
    return folder / "index"


def view_of(index, tiny_model, **protocol):
    return EvidenceView(open_local(index), Chat(load_tokenizer(tiny_model), ProtocolSettings(**protocol)))


def test_a_hit_has_its_path_and_the_match_and_opens_outwards(index, tiny_model):
    view = view_of(index, tiny_model, top_k=1, search_tokens=64, max_children=3)
    seen = asyncio.run(view.search("descale vinegar", 2000))
    assert (
        seen.text.splitlines()[1]
        == "[1] Kettle guide > Care: ... Descale the kettle with vinegar every month. ..."
    )
    assert not view.read

    whole, rest, child = asyncio.run(view.expand([1], 2000)).items
    assert whole.text.count("Nothing here") == 12 and rest.text == "Rinse it twice afterwards."
    assert (child.title, child.number) == ("Filters", 2)
    assert {item.title for item in asyncio.run(view.expand([1], 2000)).items} == {"Kettle guide", "Warranty"}
    assert "Replace them yearly." in asyncio.run(view.expand([2], 2000)).text


def test_the_commands_print_the_agents_view_and_the_tree(index, tiny_model):
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        return result.stdout

    seen = asyncio.run(view_of(index, tiny_model).search("descale", ProtocolSettings.observation_tokens))
    assert run("search", index, "descale", "--as-agent", "--model", tiny_model) == seen.text + "\n"
    headings = [line for line in run("tree", index, "kettle guide").splitlines() if "- " not in line]
    assert headings == ["Kettle guide", "  Care", "    Filters", "  Warranty"]
