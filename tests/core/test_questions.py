import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deepcontrol_core import hub
from deepcontrol_core.errors import UserError
from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Question

ASKED, ANSWERS = "Who built it?", ("Ada King", "Lovelace")
PROMPT = [
    {"role": "system", "content": "You help."},
    {"role": "user", "content": f"Reply as in Question: Where? <answer> Rome </answer>. Question: {ASKED}\n"},
]


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_flashrag_rows_keep_their_fields_and_get_defaults(tmp_path):
    full = {
        "id": "q",
        "question": "A?",
        "golden_answers": ["x"],
        "data_source": "nq",
        "supporting_ids": [4, "5"],
    }
    path = write(tmp_path / "mine.jsonl", full, {"question": "B?", "golden_answers": [1999, "", "a|b"]})
    assert read_questions(path) == [
        Question("q", "A?", ("x",), "nq", ("4", "5")),
        Question("1", "B?", ("1999", "a|b"), "mine"),
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": PROMPT, "reward_model": {"ground_truth": {"target": ANSWERS}, "style": "rule"}},
        {"prompt": PROMPT, "reward_model": {"ground_truth": ANSWERS}},
        {"prompt": json.dumps(PROMPT), "reward_model": {"ground_truth": json.dumps({"target": ANSWERS})}},
        {"prompt": "Use <search>.", "extra_info": {"question": ASKED}, "ground_truth": ANSWERS},
        {"question": ASKED, "answer": ANSWERS[0], "answer_aliases": ANSWERS},
        {"question": ASKED, "answers": {"text": ANSWERS, "answer_start": [0, 9]}},
        {"question": ASKED, "answer": {"value": ANSWERS[0], "aliases": ANSWERS}},
        {"Question": ASKED, "Golden Answers": "Ada King | Lovelace"},
        {"question": ASKED, "possible_answers": json.dumps(ANSWERS), "context": {"notes": "other"}},
    ],
)
def test_every_shape_of_row_gives_the_same_question(tmp_path, row):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "set.parquet")
    for path in (tmp_path / "set.parquet", write(tmp_path / "set.jsonl", row)):
        assert read_questions(path) == [Question("0", ASKED, ANSWERS, "set")]


def test_a_single_answer_is_never_split(tmp_path):
    path = write(
        tmp_path / "q.jsonl", {"prompt": ASKED, "reward_model": {"ground_truth": "P(a|b); Rome, Italy"}}
    )
    assert read_questions(path)[0].golden_answers == ("P(a|b); Rome, Italy",)


def test_a_whole_number_that_pandas_saved_with_a_point_is_still_an_answer(tmp_path):
    (tmp_path / "q.csv").write_text(",question,answer\n0,When?,1895.0\n1,How much?,2.05\n")
    assert [q.golden_answers for q in read_questions(tmp_path / "q.csv")] == [("1895.0", "1895"), ("2.05",)]


def test_questions_marked_unanswerable_are_left_out_and_counted(tmp_path, caplog):
    qas = [
        {"id": "a", "question": "A?", "answers": [{"text": "x"}, {"text": "x"}]},
        {"id": "b", "question": "B?", "answers": [], "is_impossible": True},
    ]
    paragraphs = [{"context": "x", "qas": qas}, {"context": "unused", "qas": []}]
    path = write(tmp_path / "squad.json", {"data": [{"title": "T", "paragraphs": paragraphs}]})
    assert [(q.id, q.golden_answers) for q in read_questions(path)] == [("a", ("x",))]
    assert "left out 1 questions" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"frage": "A?", "answer": "x"}, r"no 'question' among its fields \(frage, answer\)"),
        ({"question": " ", "answer": "x"}, "the question is empty"),
        ({"question": "A?", "answer": "#NAME?"}, "a spreadsheet has turned"),
        ({"question": "A?", "answer": "1.23E+11"}, "a spreadsheet has turned"),
        ({"question": "A?"}, "no 'golden_answers'"),
        ({"question": "A?", "golden_answers": [""]}, "the answer is empty"),
        ({"question": "A?", "answer": {"label": "x"}}, "expected text"),
        ({"prompt": "Reply in <answer> tags. Who?", "answer": "x"}, "cannot tell the question"),
        ({"question": "A?", "answer": "x", "context": [["title"]]}, "its paragraphs are not laid out"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"q\.jsonl, line 2: {message}"):
        read_questions(write(tmp_path / "q.jsonl", {"question": "Fine?", "answer": "yes"}, row))


def test_a_note_under_the_table_is_named_as_a_short_row(tmp_path):
    (tmp_path / "q.csv").write_text("id,question,answer\n1,Why?,So\nExported today\n")
    with pytest.raises(UserError, match="line 3, which has 1 of 3 cells"):
        read_questions(tmp_path / "q.csv")


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no questions"):
        read_questions(write(tmp_path / "q.jsonl"))


def test_the_command_prints_json_without_loading_heavy_libraries(tmp_path):
    path = write(tmp_path / "q.jsonl", {"question": "首都は?", "golden_answers": ["東京"]})
    command = [sys.executable, "-X", "importtime", "-m", "deepcontrol", "questions", str(path), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [(q["question"], q["golden_answers"]) for q in json.loads(result.stdout)] == [
        ("首都は?", ["東京"])
    ]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "pyarrow", "huggingface_hub"}


HUB_FILES = [
    "README.md",
    "nq/train.jsonl",
    "nq/test.jsonl",
    "hotpotqa/train.jsonl",
    "data/validation-00000-of-00002.jsonl",
    "data/validation-00001-of-00002.jsonl",
]


class Hub(BaseHTTPRequestHandler):
    """The data set `lab/qa`. Each file holds one question: its own path."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        file = path.removeprefix("/datasets/lab/qa/resolve/main/")
        listing = path == "/api/datasets/lab/qa"
        if path == "/api/datasets/lab/silent":
            self.rfile.read()  # returns when the client gives up
            return
        entries = {"id": "lab/qa", "siblings": [{"rfilename": name} for name in HUB_FILES]}
        body = json.dumps(entries if listing else {"question": file, "answer": "x"}).encode()
        self.send_response(200 if listing or file in HUB_FILES else 404)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield constants
        server.shutdown()


@pytest.mark.parametrize(
    ("source", "name", "files"),
    [
        ("hf://datasets/lab/qa/nq/train.jsonl", "nq", ["nq/train.jsonl"]),
        (Path("hf://datasets/lab/qa@main/hotpotqa/train.jsonl"), "hotpotqa", ["hotpotqa/train.jsonl"]),
        ("lab/qa:nq/train", "nq", ["nq/train.jsonl"]),
        ("lab/qa:test", "nq", ["nq/test.jsonl"]),
        ("lab/qa:validation", "qa", HUB_FILES[-2:]),
    ],
)
def test_a_hub_name_gives_its_files(local_hub, source, name, files):
    assert [(q.data_source, q.question) for q in read_questions(source)] == [(name, file) for file in files]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lab/qa:train", r"choices are: hotpotqa/train, nq/train\."),
        ("lab/qa", "name one split"),
        ("lab/other:train", "Hub did not give it"),
        ("hf://datasets/lab/qa/nq/dev.jsonl", "Hub did not give it"),
        ("hf://lab/qa", "write hf://datasets/OWNER"),
    ],
)
def test_a_wrong_hub_name_says_what_to_write(local_hub, source, message):
    with pytest.raises(UserError, match=message):
        read_questions(source)


def test_a_silent_hub_is_given_up_on(local_hub, monkeypatch):
    monkeypatch.setattr(hub, "LISTING_SECONDS", 0.05)
    with pytest.raises(UserError, match=r"Hub did not give it.*timed out"):
        read_questions("lab/silent:train")


def test_a_fetched_file_is_read_offline(local_hub, monkeypatch):
    online = read_questions("hf://datasets/lab/qa/nq/train.jsonl")
    monkeypatch.setattr(local_hub, "HF_HUB_OFFLINE", True)
    assert read_questions("hf://datasets/lab/qa/nq/train.jsonl") == online


def test_a_mistyped_local_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert not any(map(hub.is_name, ["data/train", "typo/train.jsonl.gz", "/lab/qa", "../qa", "qa"]))
