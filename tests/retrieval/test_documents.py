"""The trees of documents as documentation sites and wikis write them, and the readers' limits."""

import os
import time
import tracemalloc

import pytest
from typer.testing import CliRunner

from deepcontrol.commands.retrieval import app
from deepcontrol_core.errors import UserError
from retrieval_service.index.store import Store, write_store
from retrieval_service.readers.documents import FORMATS
from retrieval_service.readers.outline import MAX_NESTING
from tests.retrieval.test_readers import leaves, outline, read, write


def trees(path, content):
    return [outline(document) for document in read(write(path, content))]


KILN_RST = """\
:orphan:

.. _kiln:

***********
Kiln manual
***********

.. module:: kiln
   :synopsis: Fires pots.

.. toctree::
   :maxdepth: 2

   glazes

See :ref:`the chart <cones>`, :func:`~kiln.fire` and `our shop <https://example.invalid>`_
for |name|, where :math:`\\alpha < 2`.

.. |name| replace:: stoneware
.. A comment.

Loading
"""
KILN_RST += """\
'''''''

.. code-block:: python
   :linenos:

   def load():
       shelf = 1

       return shelf

.. warning:: Wear *gloves*.

.. py:function:: fire(cone, \\
                 hours=8)
   :no-index:

   Heats the kiln.

   .. versionadded:: 2.1

Let it cool.

.. list-table::

   * - Cone
     - Heat
   * - 6
     - 1222

Repairs
'''''''

.. made-up:: Bricks
   :colour: red

   They crack.

===  ===
a    ragged table
b  x c
===  ===
"""


@pytest.mark.parametrize("name", ["kiln.rst", "kiln.rst.txt"])
def test_a_sphinx_page_gives_its_sections_entries_and_whole_code(tmp_path, name):
    assert trees(tmp_path / name, KILN_RST) == [
        {
            "Kiln manual": [
                "Fires pots.",
                "See the chart, fire and our shop for stoneware, where \\alpha < 2.",
                {
                    "Loading": [
                        "def load():\n    shelf = 1\n\n    return shelf",
                        "Warning:\nWear gloves.",
                        {"fire": ["fire(cone, hours=8)\nHeats the kiln.", "Added in version 2.1."]},
                        "Let it cool.",
                        "Cone | Heat\n6 | 1222",
                    ]
                },
                {
                    "Repairs": [
                        "Made-up:\nBricks",
                        "They crack.",
                        "===  ===\na    ragged table\nb  x c\n===  ===",
                    ]
                },
            ]
        }
    ]


def test_no_break_spaces_count_as_spaces_in_markup(tmp_path):
    assert trees(tmp_path / "a.md", "#\xa0Kiln\n\nHot.") == [{"Kiln": ["Hot."]}]


def test_a_wikitext_line_is_a_paragraph_however_it_ends(tmp_path):
    assert trees(tmp_path / "a.txt", " = Clay = \n \n Red \n Grey \n") == [{"Clay": ["Red", "Grey"]}]


def test_restructuredtext_reads_no_other_file(tmp_path):
    other = write(tmp_path / "other", "private")
    text = (
        f"Open.\n\n.. include:: {other}\n\n.. literalinclude:: {other}\n\n"
        f".. raw:: html\n   :file: {other}\n\n"
        f".. csv-table::\n   :file: {other}\n\n.. raw:: html\n\n   <h1>Raw</h1>\n"
    )
    assert trees(tmp_path / "a.rst", text) == [{"a": ["Open."]}]


def test_a_built_sphinx_page_gives_entries_and_formulas_once(tmp_path):
    page = (
        "<h1>Kiln</h1><dl class='py class'><dt class='sig'>class Kiln(size)<a class=headerlink>¶</a></dt>"
        "<dd><p>A box.</p><dl><dt class='sig'>fire()</dt><dd>Heats.</dd></dl><p>Heavy.</p></dd></dl>"
        "<p>So <math><msup><mi>x</mi><mn>2</mn></msup><annotation>x^2</annotation></math>"
        "<span class=katex-html>x2</span> holds.<pre><span class=linenos>1</span>a<br><br>  b</pre>"
    )
    kiln = {"class Kiln": ["class Kiln(size)\nA box.", {"fire": ["fire()\nHeats."]}, "Heavy."]}
    assert trees(tmp_path / "a.html", page) == [{"Kiln": [kiln, "So x^2 holds.", "a\n\n  b"]}]


@pytest.mark.parametrize(
    "text",
    [
        " \n = Clay = \n \n Clay is soil . \n It holds water . \n \n = = Uses = = \n \n = = = Pots = = = \n"
        " \n Old . \n \n = Slip = \n \n Thin . \n",
        "=Clay=\n\nClay is soil .\nIt holds water .\n== Uses ==\n===Pots===\nOld .\n\n=Slip=\n\nThin .",
    ],
)
def test_wiki_headings_nest_and_each_page_is_a_document(tmp_path, text):
    assert trees(tmp_path / "wiki.txt", text) == [
        {"Clay": ["Clay is soil .", "It holds water .", {"Uses": [{"Pots": ["Old ."]}]}]},
        {"Slip": ["Thin ."]},
    ]
    assert [leaf.id for leaf in leaves(read(tmp_path))] == [f"wiki.txt#{n}" for n in (1, 2, 3, 4)]


def test_plain_text_keeps_an_example_whole_and_a_formula_as_text(tmp_path):
    text = "Glaze\n+++++\n\nRun:\n\n    mix\n\n    pour\n      slowly\n\nSo x\n= y + 1 =\nz."
    assert trees(tmp_path / "a.txt", text) == [
        {"Glaze": ["Run:\nmix\n\npour\n  slowly", "So x\n= y + 1 =\nz."]}
    ]


@pytest.mark.parametrize(
    ("opening", "closing"), [("$$", "$$"), ("\\[", "\\]"), ("\\begin{align*}", "\\end{align*}")]
)
@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_display_maths_stays_whole(tmp_path, opening, closing, gap):
    formula = f"{opening}\nq_1 \\\\\n=\n- a *b* c\n\n# d\n{closing}"
    assert trees(tmp_path / "a.md", f"# Heat\n\nWe have{gap}{formula}{gap}as shown.") == [
        {"Heat": ["We have", formula, "as shown."]}
    ]


def test_inline_maths_is_kept_and_prices_are_not_maths(tmp_path):
    text = r"Both $a*b*\{c\}$ and \(x_1 *y*\) cost $5 or *even* $6 \(net\)."
    assert trees(tmp_path / "a.md", text) == [
        {"a": [r"Both $a*b*\{c\}$ and \(x_1 *y*\) cost $5 or even $6 (net)."]}
    ]


def test_the_markdown_of_documentation_sites(tmp_path):
    text = (
        '+++\ntitle = "Unused"\n+++\nimport Tabs from "@theme/Tabs";\n\nA badge.\n\n# Wheel {#top}\n\n'
        '!!! note "Mind **this**"\n\n    It *spins*.\n\n=== "Linux"\n\n    ```sh\n    a\n\n    b\n    ```\n\n'
        ":::tip\nWet it.[^1]\n:::\n\n[^1]: Slowly\n\n" + "".join(f"{'  ' * n}- {n}\n" for n in range(49))
    )
    assert trees(tmp_path / "a.mdx", text) == [
        {
            "Wheel": [
                *("A badge.", "Mind this\nIt spins.", "Linux\na\n\nb", "Tip\nWet it.[^1]", "[^1]: Slowly"),
                "\n".join(map(str, range(49))),
            ]
        }
    ]


def test_long_code_stays_whole_and_very_long_code_is_cut_between_its_parts(tmp_path):
    part = "def step():\n" + "    heat = heat + 1\n" * 10
    for parts, pieces in (10, 1), (30, 5):
        code = "\n".join([part] * parts).strip()
        found = [leaf.text for leaf in leaves(read(write(tmp_path / "a.md", f"```\n{code}\n```")))]
        assert (len(found), "\n\n".join(found)) == (pieces, code)


@pytest.mark.parametrize(
    "rows",
    [
        [{"contents": "Raku\tFired fast."}, {"contents": '"Raku"\tCooled\tin straw.'}],
        [
            {"page_content": "Fired fast.", "metadata": {"title": "Raku", "source": "a"}},
            {"content": "Cooled\tin straw.", "meta": '{"Title": "Raku"}'},
        ],
    ],
    ids=["tab", "metadata"],
)
def test_a_title_before_a_tab_or_in_the_metadata(tmp_path, rows):
    assert trees(tmp_path / "c.jsonl", rows) == [{"Raku": ["Fired fast.", "Cooled\tin straw."]}]


def test_any_table_is_read_by_dotted_paths_and_its_refusal_shows_how(tmp_path):
    row = {"key": 7, "page": {"name": "Raku", "parts": [{"words": "Fired fast."}]}}
    corpus = write(tmp_path / "docs/c.jsonl", [row])
    with pytest.raises(UserError, match=r"line 1: .*page\.parts\.0\.words.*--text-field PATH"):
        read(corpus)
    options = ["--text-field", "page.parts.0.words", "--title-field", "page.name", "--id-field", "key"]
    result = CliRunner().invoke(app, ["index", str(corpus.parent), "--out", str(tmp_path / "out"), *options])
    assert result.exit_code == 0, result.exception
    store = Store(next(tmp_path.glob("out/data-*")))
    assert (store.corpus_id(0), store.title(0), store.text(0)) == ("7", "Raku", "Fired fast.")


def test_the_store_gives_contents_back_as_the_corpus_has_them(tmp_path):
    given = ["Raku\nFast.", '"Salt glaze"\nRough.', '"A ""B"""\r\nx\xa0y ', "Tin\tWhite.", "No title."]
    rows = [{"contents": contents} for contents in [*given, "Ash\n" + "Grey. " * 400]]
    corpus = write(tmp_path / "c.jsonl", [*rows, {"title": "Bone", "text": "Thin."}])
    write_store(read(corpus), tmp_path, lambda count: None)
    store = Store(tmp_path)
    found = [store.contents(row) for row in range(store.passages)]
    assert (found[:5], found[-1]) == (given, '"Bone"\nThin.')
    assert found[5:-1] == [f"Ash\n{store.text(row)}" for row in (5, 6, 7)]


@pytest.mark.parametrize(
    ("name", "unit"), [("a.txt", "x"), ("a.txt", "!"), ("a.txt", "So:\n\n"), ("a.rst", "*a b c d e f g h ")]
)
def test_ten_times_the_text_takes_about_ten_times_as_long(tmp_path, name, unit):
    def seconds(size):
        path = write(tmp_path / name, unit * (size // len(unit)))
        start = time.process_time()
        found = leaves(read(path))
        spent = time.process_time() - start
        assert "".join("".join(leaf.text.split()) for leaf in found) == "".join(path.read_text().split())
        return spent

    seconds(100)
    assert seconds(100_000) < 30 * seconds(10_000) + 0.2


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.suffixes[0])
def test_a_file_past_its_limit_is_refused_unread(tmp_path, kind):
    path = write(tmp_path / f"big{kind.suffixes[0]}", "")
    os.truncate(path, kind.mebibytes * 2**20 + 1)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=rf"big\.\w+ is larger than {kind.mebibytes} MiB"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.jsonl", [{"text": "a"}, {"text": "b", "section": ["s"] * 2000}], "line 2: .* 2,000 deep"),
        ("c.jsonl", [{"text": ["Section::::" + "s.:" * 1999 + "s.", "b"]}], "line 1: .* 2,000 deep"),
        ("a.md", ">" * 2000 + " a", "nest"),
        ("a.rst", "- " * 2000 + "a", "nest"),
        ("a.html", "<div>" * 10_001 + "a", "nest"),
    ],
    ids=["rows", "kilt", "markdown", "rst", "html"],
)
def test_nesting_past_the_limit_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(write(tmp_path / name, content))


def test_nesting_up_to_the_limit_is_stored(tmp_path):
    corpus = write(tmp_path / "c.jsonl", [{"text": "a", "section": ["s"] * MAX_NESTING}])
    write_store(read(corpus), tmp_path, lambda count: None)
    assert len(Store(tmp_path).ancestors(0)) == MAX_NESTING + 1


def test_prose_that_looks_like_a_heading_stays_prose(tmp_path):
    prose = "Clay dries. " * 50 + "End."
    assert trees(tmp_path / "a.md", f"{prose}\n---\nMore.") == [{"a": [prose, "More."]}]


def test_a_file_name_that_is_not_utf_8_is_spelled_out(tmp_path):
    write(tmp_path / "docs" / os.fsdecode(b"gr\xe8s.txt"), "Hard.")
    (out := tmp_path / os.fsdecode(b"ind\xe8x")).mkdir()
    write_store(read(tmp_path / "docs"), out, lambda count: None)
    store = Store(out)
    assert (store.corpus_id(0), store.title(0), store.text(0)) == (r"gr\xe8s.txt#1", r"gr\xe8s", "Hard.")


def test_pipes_dead_links_and_our_own_output_are_left_out_and_listed(tmp_path, caplog):
    write(tmp_path / "a.md", "Kept.")
    write(tmp_path / "race/run.json", '{"distance": 5}')
    write(tmp_path / "race/b.md", "Also kept.")
    write(tmp_path / "runs/first/run.json", '{"format": 1}')
    write(tmp_path / "runs/first/model/README.md", "A model.")
    write(tmp_path / "report.html", '<meta name="generator" content="DeepControl report"><p>Scores.')
    write(tmp_path / "searchindex.js", "")
    write(tmp_path / "_sources/a.rst.txt", "Kept.")
    for name in "pipe.txt", "pipe.jsonl":
        os.mkfifo(tmp_path / name)
    (tmp_path / "self.md").symlink_to("self.md")
    assert [leaf.text for leaf in leaves(read(tmp_path))] == ["Kept.", "Also kept."]
    for listed in (
        "pipe.jsonl, pipe.txt, self.md",
        "DeepControl wrote: report.html, runs/first",
        "pages: _sources",
    ):
        assert listed in caplog.text
    with pytest.raises(UserError, match=r"Cannot read .*self\.md"):
        read(tmp_path / "self.md")
