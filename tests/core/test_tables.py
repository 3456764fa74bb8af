import csv
import gzip
import io
import json
import os
import random
import re
import subprocess
import sys
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deepcontrol_core import tables
from deepcontrol_core.errors import UserError
from deepcontrol_core.tables import json_values, limits
from deepcontrol_core.tables.cells import as_id, as_text, as_texts

ROWS = [{"id": "1", "text": 'Café, "open"'}, {"id": "2", "text": "two\nlines\u2028北京"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [row for _, row in tables.read_rows(path, ["id", "text"])]


def as_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return out.getvalue()


def as_parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


def as_tar(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


SAME = {
    "plain.jsonl": JSONL,
    "windows.JSONL": b"\xef\xbb\xbf\r\n" + JSONL.replace(b"\n", b"\r\n \r\n"),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "capitals.jsonl": JSONL.replace(b'"text"', b'"Text"'),
    "no-suffix": JSONL,
    "plain.jsonl.gz": gzip.compress(JSONL),
    "wiki-18.jsonl.gz": gzip.compress(as_tar({"data00/wiki_dump.jsonl": JSONL})),
    "macos.tar": as_tar({"._rows.jsonl": b"\0", "rows.jsonl": JSONL}),
    "plain.parquet": as_parquet(ROWS),
    "plain.csv": as_csv(ROWS),
    "plain.tsv.gz": gzip.compress(as_csv(ROWS, delimiter="\t").encode()),
    "excel.csv": "\ufeffsep=;\r\n" + as_csv(ROWS, delimiter=";") + ";\r\n;\r\n",
    "titled.csv": "Text\nExported today, by me\n\n" + as_csv(ROWS).replace("id,text", "ID ,Text"),
    "joined-excel.csv": "".join("\ufeff" + as_csv([row], quoting=csv.QUOTE_ALL) for row in ROWS),
    "notes.csv": "note\n" * 19 + as_csv(ROWS),
    "joined.csv": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_of_a_table_reads_the_same(tmp_path, name):
    assert read(tmp_path, name, SAME[name]) == ROWS


BAD = {
    "broken.jsonl": (JSONL + b"\n{oops\n" + JSONL, "line 4: '{oops' is not JSON"),
    "short.jsonl": (JSONL[:-20], "line 2.*cut short"),
    "number.jsonl": (JSONL + b"7\n", "line 3: expected an object"),
    "comma.json": ('\n[\n{"id": 1},\n]', "line [34]: not JSON"),
    "short.jsonl.gz": (gzip.compress(JSONL)[:-12], "cut short"),
    "short-wiki.jsonl.gz": (gzip.compress(as_tar({"rows": JSONL * 200}))[:-4], "cut short"),
    "short.tar": (as_tar({"rows": JSONL * 200})[: 512 + len(JSONL) * 100], "cut short"),
    "two.tar.gz": (gzip.compress(as_tar({"a": JSONL, "b": JSONL})), "exactly one file"),
    "short.parquet": (as_parquet(ROWS)[:-9], "cut short"),
    "ansi.csv": ("id,text\n1,Café au lait\n".encode("cp1252"), "near.*Caf.*Save it as UTF-8"),
    "utf16.tsv": ("id\ttext\n1\ta\n".encode("utf-16"), "Save it as UTF-8"),
    "book.xlsx": (b"PK\x03\x04\xff", "Save it as CSV"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "headless.csv": ("1,a\n2,b\n", "line 1.*not a header"),
    "late.csv": ("note\n" * 20 + "id,text\n1,a\n", "first 20 lines"),
    "twice.csv": ("text,Text\na,b\n", "two columns"),
    "twice.jsonl": ('{"text": "a", "Text": "b"}', "two columns"),
    "twice.parquet": (as_parquet([{"text": "a", "Text": "b"}]), "two columns"),
    "deep.jsonl": ('{"text": ' + "[" * 500_000, "nested too deeply"),
    "digits.json": ('[{"id": ' + "9" * 5000 + "}]", "thousands of digits"),
    "wide.csv": ('id,text\n1,"a\nb"\n2,Paris, France\n', "line 4: 3 cells"),
    "quote.csv": ('id,text\n1,"open\n2,b\n', "line 2: a quoted cell"),
    "quote.tsv": ('id\ttext\n1\t"open\n2\tsaid "b"\n', "line 2: a quoted cell"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_table_is_refused_with_its_name_and_the_cause(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"nowhere\.csv: No such file"):
        list(tables.read_rows(tmp_path / "nowhere.csv", []))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "')])
def test_a_gzip_with_a_1_gb_line_is_refused_under_a_memory_cap(tmp_path, name, start):
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress(start.encode()) + gzip.compress(b"x" * 1_000_000) * 1000)
    capped = ["sh", "-c", 'ulimit -v 600000 && exec "$@"', "sh", sys.executable, "-m", "deepcontrol"]
    options = ["--question-field", "text"]
    result = subprocess.run([*capped, "questions", path, *options], capture_output=True, text=True)
    assert result.returncode == 2
    assert re.search(f"{name}.gz, (line|record) [12]: .* 100,000,000 characters", result.stderr)


def test_the_limit_is_on_a_row_and_not_on_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 200)
    assert read(tmp_path, "long.json", json.dumps(ROWS * 50)) == ROWS * 50
    with pytest.raises(UserError, match="line 2, where a quoted cell may be left open: one row is over"):
        read(tmp_path, "open.csv", 'id,text\n1,"' + "line\n" * 100)
    wide = [{"text": "x" * 300}]
    for name, content in {"wide.json": json.dumps(wide), "wide.parquet": as_parquet(wide)}.items():
        with pytest.raises(UserError, match=f"{name}.*over the limit"):
            read(tmp_path, name, content)


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 50])
def test_a_json_list_reads_the_same_wherever_its_chunks_end(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(json_values, "CHUNK", chunk)
    rows = [*ROWS, {"id": -1.5e-9, "text": "😀" * 9, "more": [False, None, {}, []]}] * 3
    for indent in (None, 2):
        assert read(tmp_path, "list.json", json.dumps(rows, indent=indent)) == rows
    with pytest.raises(UserError, match=r"line 3: not JSON.*column 18"):
        read(tmp_path, "bad.json", '[\n{"id": 1},\n{"id": 2}, {"id" 3}]')
    with pytest.raises(UserError, match="cut short"):
        read(tmp_path, "cut.json", json.dumps(rows)[:-1])


def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "rows.jsonl")
    with pytest.raises(UserError, match="is a pipe"):
        list(tables.read_rows(tmp_path / "rows.jsonl", []))


def test_an_unquoted_tsv_keeps_its_quotations(tmp_path):
    rows = read(tmp_path, "raw.tsv", 'id\ttext\n1\t"Weird Al" sings\n2\ta 7" single\n')
    assert [row["text"] for row in rows] == ['"Weird Al" sings', 'a 7" single']


def test_random_tables_survive_every_separator_and_quoting(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        rows = [
            {"id": str(n), "text": "".join(rng.choices('ab ,;|\t"\n\\é北', k=rng.randrange(9))).strip()}
            for n in range(rng.randint(1, 30))
        ]
        dialect = {
            "delimiter": rng.choice(",;\t|"),
            "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        }
        assert read(tmp_path, "random.csv", as_csv(rows, **dialect)) == rows


def test_no_cut_of_a_compressed_table_passes_for_whole(tmp_path):
    for whole in (SAME["plain.jsonl.gz"], SAME["wiki-18.jsonl.gz"]):
        for length in range(2, len(whole)):
            with pytest.raises(UserError, match="cut short"):
                read(tmp_path, "cut.jsonl.gz", whole[:length])


@pytest.mark.parametrize("cell", ['["a", "b\'s"]', "['a', \"b's\"]", "['a'\n \"b's\"]", ["a", None, " b's"]])
def test_a_list_in_a_cell_is_read_as_json_python_and_numpy_print_it(cell):
    assert as_texts("here", cell) == ["a", "b's"]


def test_values_become_the_text_that_was_meant():
    values = [1999, 1999.0, 2.5, "2.0", float("nan"), None, " Cafe\u0301\xa0x\0"]
    assert [as_text("here", value) for value in values] == ["1999", "1999", "2.5", "2.0", "", "", "Café x"]
    assert [as_id("here", value) for value in (0, "12.0", "007", "v1.0")] == ["0", "12", "007", "v1.0"]
    assert as_texts("here", "[sic] it") == ["[sic] it"]
    with pytest.raises(UserError, match=r"here.*half a character"):
        as_text("here", "cut \ud83d")
