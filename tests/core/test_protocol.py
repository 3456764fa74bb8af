import random
from functools import cache

import pytest

from actors.endpoint import endpoint_chat
from deepcontrol_core.protocol import Action, complies, fill
from deepcontrol_core.records import Guidance
from deepcontrol_core.settings import ProtocolSettings

TREE = ProtocolSettings(kind="tree")


@cache
def tags(protocol):
    return endpoint_chat(protocol).format


def parse_action(text, protocol):
    return tags(protocol).parse(text)


def write_action(action, protocol):
    return tags(protocol).write(action)


@pytest.mark.parametrize(
    ("text", "action"),
    [
        ("<search> red fox </search>", Action("search", "red fox")),
        ("<think>Not <answer>1</answer> yet.</think>\n<search>x</search>", Action("search", "x")),
        ('<expand>{"doc_ids": [2, 4, 2]}</expand>', Action("expand", ids=(2, 4))),
        ("So: <answer>42</answer><information>made up", Action("answer", "42")),
    ],
)
def test_actions(text, action):
    assert parse_action(text, TREE) == action
    assert parse_action(write_action(action, TREE), TREE) == action


@pytest.mark.parametrize(
    "text",
    [
        "Paris",
        "<search>open",
        "</search>",
        "<answer> </answer>",
        "<search>a</answer>",
        "<search>a<answer>b</answer>",
        "<think><answer>guess</answer>",
        "<expand>2</expand>",
        '<expand>{"doc_ids": []}</expand>',
        '<expand>{"doc_ids": [true]}</expand>',
        '<expand>{"doc_ids": [1, 2, 3, 4]}</expand>',
        "<expand>" + "[" * 5000 + "</expand>",
    ],
    ids=lambda text: text[:40],
)
def test_malformed_turns(text):
    assert parse_action(text, TREE).kind == "malformed"


def test_the_flat_protocol_has_no_expand():
    assert (
        parse_action('<expand>{"doc_ids": [1]}</expand>', ProtocolSettings(kind="flat")).kind == "malformed"
    )


def test_whatever_is_thought_changes_no_action():
    pieces = [
        "<think>",
        "<search>",
        "</search>",
        "<answer>",
        "</answer>",
        "<expand>",
        "</expand>",
        "x",
        "{",
        "\n",
    ]
    rng = random.Random(0)
    for _ in range(500):
        noise = "".join(rng.choices(pieces, k=rng.randrange(8)))
        assert parse_action(f"<think>{noise}</think><search>q</search>{noise}", TREE) == Action("search", "q")


def test_compliance():
    search, answer, expand = Action("search", "q"), Action("answer", "a"), Action("expand", ids=(1, 2))
    actions = search, answer, expand, Action("malformed")
    assert [complies(a, Guidance("stop")) for a in actions] == [False, True, False, False]
    assert [complies(a, Guidance("continue")) for a in actions] == [True, False, False, False]
    assert [complies(a, Guidance("expand", (2, 5))) for a in actions] == [False, False, True, False]
    assert not complies(expand, Guidance("expand", (5,)))


def test_braces_in_values_stay_text():
    assert fill('{"a": 1} {title} {text}', title="{text}", text="t") == '{"a": 1} {text} t'


def test_any_text_parses_and_a_written_action_reads_back():
    rng, protocol = random.Random(1), ProtocolSettings()
    tags = [f"<{slash}{tag}>" for tag in ("think", "search", "expand", "answer") for slash in ("", "/")]
    words = ["a", " ", "\n", "{", "}", "[1]", '"doc_ids":', "é", "中", "\0", "<", "9" * 5000, "[" * 5000]
    for _ in range(3000):
        action = parse_action("".join(rng.choices(tags + words, k=rng.randrange(8))), protocol)
        assert action.argument or action.ids
        if action.kind != "malformed":
            assert parse_action(write_action(action, protocol), protocol) == action
        ids = Action("expand", ids=tuple(rng.sample(range(1, 99), rng.randint(1, protocol.max_expand))))
        assert parse_action(write_action(ids, protocol), protocol) == ids
