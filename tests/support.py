"""Builders that tests share."""

import json
import shutil

import numpy as np

from deepcontrol_core.records import Guidance, Question, Request, Trajectory, Turn

QUESTION = Question("0", "Where was Ada Quill born?", ("Tolvik",))
PROBE = list(range(40, 104))
# Leaves these out of a finished run's copy, which then trains from step 1 without a new warm start.
AFTER_WARM_START = shutil.ignore_patterns("checkpoints", "model", "metrics.jsonl", "trajectories")
ROWS = [
    ("Ada Quill", "Birth", "A winter child. Ada Quill was born in Tolvik."),
    ("Ada Quill", "Work", "A long career. Ada Quill worked as a baker."),
    ("Tolvik", "River", "A green valley. Tolvik lies on the river Amber."),
    ("Tolvik", "Trade", "A busy market. Tolvik is known for its salt."),
    ("Comets", None, "Comets are icy bodies that orbit stars."),
    ("Fungi", None, "Fungi spread through spores underground."),
]


def make_model(folder, family="llama", seed=0, **shape):
    from deepcontrol.demo.tiny_model import write_tiny_model

    write_tiny_model(folder, [text for *_, text in ROWS] * 3, seed, family, **shape)
    return str(folder)


def make_retriever(folder, rows=ROWS):
    """A real BM25 index, searched in this process."""
    from retrieval_service.client import open_local
    from retrieval_service.index.build import build_index

    corpus = folder / "corpus.jsonl"
    records = [{"id": str(i), "title": t, "section": s, "text": x} for i, (t, s, x) in enumerate(rows)]
    corpus.write_text("".join(json.dumps(record) + "\n" for record in records))
    build_index([corpus], folder / "index", encoder="words", summary_words=3)
    return open_local(folder / "index")


def as_first_format(record, *without):
    """Rewrites a stored thing's record as format 1 had it, with no kind and no list of files."""
    fields = json.loads(record.read_text()) | {"format": 1}
    record.write_text(json.dumps({k: v for k, v in fields.items() if k not in ("kind", "files", *without)}))


def make_trajectory(turns, prompt=(5, 6, 7), observation=3, group=0, seed=0, question=QUESTION):
    """Random tokens around turns given as (action, sampled tokens, reward[, guidance])."""
    rng = np.random.default_rng(seed)
    tokens, sampled, made = list(prompt), [False] * len(prompt), []
    for action, length, reward, *guidance in turns:
        made.append(Turn(len(tokens), len(tokens) + length, "", action, reward=reward))
        made[-1].guidance = Guidance(*guidance) if guidance else None
        tokens += rng.integers(250, size=length + observation).tolist()
        sampled += [True] * length + [False] * observation
    logprobs = np.where(sampled, -6.0, 0.0).astype(np.float32)
    end = "answered" if made and made[-1].action == "answer" else "turn_limit"
    request = Request(question, group=group)
    return Trajectory(request, np.array(tokens, np.int32), np.array(sampled), logprobs, made, [], end)


def make_batch():
    """Episodes of unequal lengths that share a 12-token prompt, with both kinds of overruled turn."""
    scripts = [
        [("search", 3, 0.0), ("expand", 2, 0.2), ("answer", 4, 1.0)],
        [("answer", 1, 0.1)],
        [("search", 2, 0.0), ("answer", 3, 0.1, "continue"), ("search", 5, 0.0), ("answer", 2, 0.7)],
        [("search", 4, 0.0), ("search", 2, 0.0, "stop"), ("answer", 3, 0.5)],
        [("malformed", 6, -0.2)],
    ]
    prompts = [[*range(20, 32), *range(40 + i, 43 + 2 * i)] for i in range(len(scripts))]
    return [make_trajectory(script, prompts[i], observation=4, seed=i) for i, script in enumerate(scripts)]
