"""A small corpus, and policies whose every move is known."""

import json
import re

MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
TOWNS = {"Ada": "Tolvik", "Bram": "Ostrand", "Cora": "Velmar", "Dov": "Quillon"}
CORPUS = [
    (name, None, f"A winter child. {name} was born in {town}. {MARKUP}") for name, town in TOWNS.items()
]
CORPUS += [
    ("Comets", None, "Comets are icy bodies."),
    ("Tolvik", None, "A green valley. It lies on the Amber."),
]
QUESTIONS = [
    {"id": name, "question": f"Where was {name} born?", "golden_answers": [town]}
    for name, town in TOWNS.items()
]
OPEN = '<expand>{"doc_ids": [1]}</expand>'


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def reader(messages):
    """Searches for the person, opens the first source, and answers from the passage, under any protocol."""
    if town := re.search(r"born in (\w+)", messages[-1]):
        return f"<answer>{town[1]}</answer>"
    if "<search>" not in messages[0]:
        return "<answer>Tolvik</answer>"
    return OPEN if messages[1:] else f"<search>{re.search(r'was (.+) born', messages[0])[1]}</search>"


def playing(*turns):
    return lambda messages: turns[min(len(messages) // 2, len(turns) - 1)]
