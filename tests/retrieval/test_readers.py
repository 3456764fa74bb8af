import gzip
import json
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reportlab.pdfgen.canvas import Canvas

from deepcontrol_core.errors import UserError
from deepcontrol_core.questions import read_questions
from retrieval_service.readers import read_corpus
from retrieval_service.readers.splitting import MAX_WORDS
from retrieval_service.tree import Paragraph, Section


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(*paths, **options):
    return list(read_corpus(paths, **options))


def leaves(nodes):
    return [
        leaf for node in nodes for leaf in (leaves(node.children) if isinstance(node, Section) else [node])
    ]


def outline(node):
    return node.text if isinstance(node, Paragraph) else {node.title: [outline(c) for c in node.children]}


PASSAGES = [("0", 'The "Ark"', "One."), ("1", 'The "Ark"', "Two, too."), ("2", "Oslo", "Three.")]
TREES = [
    Section('The "Ark"', [Paragraph("0", "One."), Paragraph("1", "Two, too.")]),
    Section("Oslo", [Paragraph("2", "Three.")]),
]
WIKI = [
    {"id": "0", "contents": '"The ""Ark"""\nOne.'},
    {"id": "1", "contents": '"The "Ark""\r\nTwo, too.'},
    {"id": "2", "contents": "Oslo\nThree."},
]
FLAT = {
    "wiki.jsonl": WIKI,
    "titled.jsonl": [row | {"title": title} for row, (_, title, _) in zip(WIKI, PASSAGES, strict=True)],
    "no-ids.jsonl": [{"title": title, "text": text} for _, title, text in PASSAGES],
    "beir.jsonl": [{"_id": id, "title": title, "text": text, "metadata": {}} for id, title, text in PASSAGES],
    "dpr.tsv": 'id\ttext\ttitle\n0\t"One."\t"The ""Ark"""\n1\tTwo, too.\tThe "Ark"\n2\tThree.\tOslo\n',
    "sheet.csv": '\ufeffArk\r\n\r\nTitle;Text\r\nThe "Ark";One.\r\n;\r\nThe "Ark";Two, too.\r\nOslo;Three.',
}


@pytest.mark.parametrize("name", FLAT)
def test_every_flat_format_gives_the_same_trees(tmp_path, name):
    assert read(write(tmp_path / name, FLAT[name])) == TREES


def test_an_article_runs_on_across_parquet_shards_in_their_natural_order(tmp_path):
    for number, (id, title, text) in zip((2, 10, 11), PASSAGES, strict=True):
        table = pa.table({"id": [int(id)], "title": [title], "text": [text]})
        pq.write_table(table, tmp_path / f"part-{number}.parquet")
    assert read(tmp_path) == TREES


def test_wiki_18_loads_as_the_gzipped_tar_that_it_is_and_a_short_copy_does_not(tmp_path):
    path = tmp_path / "wiki-18.jsonl.gz"
    with tarfile.open(path, "w:gz") as archive:
        archive.add(write(tmp_path / "rows", WIKI), "data00/wiki_dump.jsonl")
    assert read(path, split_long=False) == TREES
    with pytest.raises(UserError, match=r"wiki-18\.jsonl\.gz is damaged or cut short"):
        read(write(path, path.read_bytes()[:-30]))


def test_documents_stream_until_a_bad_row_is_named(tmp_path):
    rows = write(tmp_path / "rows", [*WIKI, {"id": "3"}, *WIKI]).read_bytes()
    documents = read_corpus([write(tmp_path / "wiki.jsonl.gz", gzip.compress(rows))])
    assert next(documents) == TREES[0]
    with pytest.raises(UserError, match=r"wiki\.jsonl\.gz, line 4: no 'text'"):
        list(documents)


def test_rows_without_a_title_are_documents_of_their_own(tmp_path):
    long_line = "word " * 40 + "end."
    path = write(tmp_path / "c.jsonl", [{"contents": "Just text."}, {"contents": f"{long_line}\nMore."}])
    assert [outline(d) for d in read(path)] == [{"": ["Just text."]}, {"": [f"{long_line}\nMore."]}]


def test_a_table_whose_text_column_is_empty_is_refused(tmp_path):
    with pytest.raises(UserError, match="No text in"):
        read(write(tmp_path / "c.jsonl", [{"title": "A", "text": ""}, {"title": "B", "text": None}]))


def test_sections_and_a_summary_come_from_their_fields(tmp_path):
    sections = [None, "Life", ["Life", "Youth"], "Work", "Life"]
    rows = [
        {"title": "Ada", "section": s, "text": str(n), "summary": "A poet."} for n, s in enumerate(sections)
    ]
    (document,) = read(write(tmp_path / "c.jsonl", rows))
    assert document.summary == "A poet."
    assert outline(document) == {
        "Ada": ["0", {"Life": ["1", {"Youth": ["2"]}]}, {"Work": ["3"]}, {"Life": ["4"]}]
    }


def test_kilt_headings_nest_and_bullets_stay_with_their_lead(tmp_path):
    text = ["Ada\n", "Lead.\n", "Section::::Life.\n", "Section::::Life.:Youth: a start.\n", "She had:\n"]
    text += ["BULLET::::- a cat\n", "BULLET::::- a loom\n", "Section::::Work.\n", "BULLET::::- notes\n"]
    path = write(tmp_path / "kilt.jsonl", [{"wikipedia_id": "9", "wikipedia_title": "Ada", "text": text}])
    assert outline(*read(path)) == {
        "Ada": [
            "Lead.",
            {"Life": [{"Youth: a start": ["She had:\n- a cat\n- a loom"]}]},
            {"Work": ["- notes"]},
        ]
    }
    assert [leaf.id for leaf in leaves(read(path, split_long=False))] == ["9"]


QA = {"question": "Where?", "answer": "Oslo"}
BUNDLES = {
    "hotpotqa": QA
    | {"context": [["A b", ["One.", " Two."]], ["C", ["No."]]], "supporting_facts": [["A b", 1]]},
    "hotpotqa on the hub": QA
    | {
        "context": {"title": ["A b", "C"], "sentences": [["One.", " Two."], ["No."]]},
        "supporting_facts": {"title": ["A b"], "sent_id": [1]},
    },
    "musique": QA
    | {
        "paragraphs": [
            {"title": "A b", "paragraph_text": "One. Two.", "is_supporting": True},
            {"title": "C", "paragraph_text": "No.", "is_supporting": False},
        ]
    },
    "musique with text": QA
    | {
        "paragraphs": [
            {"title": "A b", "text": "One. Two.", "is_supporting": True},
            {"title": "C", "text": "No.", "is_supporting": False},
        ]
    },
    "flashrag": QA
    | {
        "metadata": {
            "context": {"title": ["A b", "C"], "sentences": [["One.", " Two."], ["No."]]},
            "supporting_facts": {"title": ["A b"], "sent_id": [1]},
        }
    },
    "squad": {
        "data": [
            {"title": "A_b", "paragraphs": [{"context": "One. Two.", "qas": [QA]}]},
            {"title": "C", "paragraphs": [{"context": "No.", "qas": []}]},
        ]
    },
}


@pytest.mark.parametrize("layout", BUNDLES)
def test_paragraphs_beside_questions_are_read_once_with_the_ids_that_the_questions_name(tmp_path, layout):
    path = write(tmp_path / "both.json", [BUNDLES[layout]] * 2)
    documents = read(path)
    assert [outline(d) for d in documents] == [{"A b": ["One. Two."]}, {"C": ["No."]}]
    assert [q.supporting_ids for q in read_questions(path)] == [(documents[0].children[0].id,)] * 2


def test_random_rows_keep_their_order_their_ids_and_every_word(tmp_path):
    rng = random.Random(0)
    words = ["Word", "word", "word", "end.", "Dr.", "北京", "。", "x" * 70, "\n"]
    rows = [
        {
            "id": str(number),
            "title": rng.choice(["A", "A", "B", ""]),
            "section": rng.choices("XY", k=rng.randrange(3)),
            "text": " ".join(rng.choices(rng.sample(words, 3), k=rng.choice([0, 5, 290, 320, 900]))).strip(),
        }
        for number in range(150)
    ]
    path = write(tmp_path / "c.jsonl", rows)
    assert leaves(read(path, split_long=False)) == [Paragraph(row["id"], row["text"]) for row in rows]
    joined = {}
    for piece in leaves(read(path)):
        assert len(piece.text.split()) <= MAX_WORDS
        joined[piece.id] = joined.get(piece.id, "") + "".join(piece.text.split())
    assert list(joined.items()) == [(row["id"], "".join(row["text"].split())) for row in rows]


def test_a_paragraph_is_cut_from_301_words_on(tmp_path):
    path = write(tmp_path / "c.jsonl", [{"text": "Tea. " * words} for words in (MAX_WORDS, MAX_WORDS + 1)])
    assert [len(piece.text.split()) for piece in leaves(read(path))] == [300, 150, 151]


@pytest.mark.parametrize(
    "sentence",
    [
        "Dr. J. Smith paid 3.5 pounds, e.g. for tea. ",
        "他说：“北京是中国的首都。”",
        "Он жил в г. Туле давно! ",
    ],
)
def test_only_long_paragraphs_are_split_and_at_sentence_ends(tmp_path, sentence):
    rows = [{"id": "short", "text": sentence * 20}, {"id": "long", "text": sentence * 100}]
    short, *pieces = leaves(read(write(tmp_path / "c.jsonl", rows)))
    assert short.text == (sentence * 20).strip()
    assert len(pieces) > 2
    assert all(
        piece.id == "long" and not piece.text.replace(sentence.strip(), "").strip() for piece in pieces
    )


GUIDE = {
    "Café guide": ["Start here.", {"Brewing": ["Boil water.", {"Tea": ["Wait."]}]}, {"Prices": ["Low."]}]
}
DOCUMENTS = {
    "a.md": "# Café guide\n\nStart\n*here*.\n\n## Brewing\n\nBoil [water](u).\n"
    "\n#### Tea\nWait.\n## Prices\nLow.",
    "front.md": "---\ntitle: Café guide\n---\nStart here.\n# Brewing\n"
    "Boil water.\n## Tea\nWait.\n# Prices\nLow.",
    "a.txt": "Café guide\n====\nStart here.\n\nBrewing\n---\n\nBoil water.\n"
    " \nTea\n~~~\nWait.\n\nPrices\n---\nLow.",
    "a.HTML": """<title>Site</title><style>p {}</style><nav><h2>Menu</h2></nav><h1>Caf&eacute; guide</h1>
        Start <b>he</b>re.<script>x()</script><section><h2>Brewing<a class=headerlink>¶</a></h2><p>Boil
        water.<!-- no --><h3>Tea</h3><div>Wait.</div></section>
        <h2>Prices</h2><p>Low.<footer>Legal</footer>""",
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_headings_become_the_tree_also_in_files_saved_on_windows(tmp_path, name):
    (document,) = read(write(tmp_path / name, DOCUMENTS[name]))
    assert outline(document) == GUIDE
    assert [leaf.id for leaf in leaves([document])] == [f"{name}#{number}" for number in (1, 2, 3, 4)]
    assert read(write(tmp_path / name, "\ufeff" + DOCUMENTS[name].replace("\n", "\r\n"))) == [document]


def test_markdown_keeps_code_lists_tables_and_tags_that_are_words(tmp_path):
    text = (
        "Use List<String>, <script> and <answer>x</answer>.\n\n```\n# not a heading\n  indented\n```\n\n"
        "Steps:\n\n"
        "- one\n\n  - inner\n- two\n\n| Item | Price |\n|---|---|\n| Tea | 3 |\n\n<!-- note -->\n\n## To do\n"
    )
    assert outline(*read(write(tmp_path / "notes.md", text))) == {
        "notes": [
            "Use List<String>, <script> and <answer>x</answer>.",
            "# not a heading\n  indented",
            "Steps:\none\ninner\ntwo",
            "Item | Price\nTea | 3",
            "To do",
        ]
    }


def test_html_is_decoded_as_it_declares_and_may_nest_deeply(tmp_path):
    page = ("<meta charset=windows-1251><title>Город</title>" + "<span>" * 2000 + "Тула").encode("cp1251")
    assert outline(*read(write(tmp_path / "a.html", page))) == {"Город": ["Тула"]}


def make_pdf(path, pages, bookmarks=(), **options):
    canvas = Canvas(str(path), **options)
    for number, paragraphs in enumerate(pages, 1):
        canvas.setFont("Helvetica", 9)
        canvas.drawString(70, 810, "Company handbook")
        canvas.drawString(300, 30, str(number))
        for at, (size, text) in enumerate(paragraphs):
            canvas.setFont("Helvetica", size)
            for row, line in enumerate(text.split("\n")):
                canvas.drawString(70, 720 - 70 * at - 12 * row, line)
            if text in bookmarks:
                canvas.bookmarkPage(text)
                canvas.addOutlineEntry(text, text, level=bookmarks[text])
        canvas.showPage()
    canvas.save()
    return path


@pytest.mark.parametrize(
    ("large", "small", "bookmarks"), [(16, 13, {}), (10, 10, {"Brewing": 0, "Tea": 1, "Prices": 0})]
)
def test_pdf_headings_come_from_type_sizes_or_bookmarks(tmp_path, large, small, bookmarks):
    pages = [
        [(22, "Café guide"), (10, "Start here."), (large, "Brewing"), (10, "Boil")],
        [(10, "wa-\nter."), (small, "Tea"), (10, "Wait.")],
        [(large, "Prices"), (10, "Low.")],
    ]
    assert outline(*read(make_pdf(tmp_path / "a.pdf", pages, bookmarks))) == GUIDE


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: make_pdf(folder / "scan.pdf", [[], [], []]), r"scan\.pdf has no text.*OCR"),
        (lambda folder: make_pdf(folder / "a.pdf", [[(10, "x")]], encrypt="word"), "password"),
        (lambda folder: write(folder / "a.pdf", "%PDF-1.4 and no more"), "not a readable PDF"),
        (lambda folder: write(folder / "a.txt", "Café noir".encode("cp1252")), r"a\.txt is not UTF-8"),
        (lambda folder: write(folder / "a.html", "<p>Café noir".encode("cp1252")), r"a\.html is not UTF-8"),
        (lambda folder: write(folder / "a.jsonl", "{oops\n").parent, r"a\.jsonl, line 1"),
        (lambda folder: write(folder / "a.jsonl", [QA]), "no 'text' among its fields"),
        (lambda folder: write(folder / "empty.md", "\n").parent, "No text in"),
        (lambda folder: folder / "typo", "typo: No such file"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, make, message):
    with pytest.raises(UserError, match=message):
        read(make(tmp_path))


def test_a_folder_gives_each_document_once_and_tells_what_it_left_out(tmp_path, caplog):
    for name in ("b.md", "sub/b.md", ".git/c.md", "plan.docx"):
        write(tmp_path / "docs" / name, "Text.")
    write(tmp_path / "docs/package.json", '{"name": "site"}')
    (tmp_path / "docs/sub/loop").symlink_to(tmp_path / "docs")
    found = read(tmp_path / "docs", tmp_path / "docs/b.md")
    assert [leaf.id for leaf in leaves(found)] == ["b.md#1", "sub/b.md#1"]
    assert "left out 2 files" in caplog.text
    assert "package.json, *.docx" in caplog.text


def test_files_of_one_name_in_two_folders_get_different_ids(tmp_path):
    folders = [write(tmp_path / name / "a.md", "Text.").parent for name in ("x", "y")]
    assert [leaf.id for leaf in leaves(read(*folders))] == ["x/a.md#1", "y/a.md#1"]


def test_the_queries_in_a_beir_folder_are_not_passages(tmp_path):
    write(tmp_path / "corpus.jsonl", FLAT["beir.jsonl"])
    write(tmp_path / "queries.jsonl", [{"_id": "q", "text": "Where?"}])
    assert read(tmp_path) == TREES
