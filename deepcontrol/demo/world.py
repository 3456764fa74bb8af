"""A fictional encyclopedia, and questions about it, from a seed. No model can know the answers."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

FIRST = "Ada Bram Cora Dov Edda Finn Gia Hugo Ines Jon Kira Leo Mona Nils Opal Pia Rex Sara Tom Una".split()  # noqa: SIM905
STEMS = "Ash Bel Cold Dun Elm Fair Glen Hart Iron Kel Lang Mar Nor Oak Pen Red Stan Thorn Wil West".split()  # noqa: SIM905
FAMILY_ENDINGS = ["by", "field", "man", "son", "ley", "wood", "more", "well", "smith", "ridge"]
TOWN_ENDINGS = ["ford", "ton", "mouth", "haven", "bridge", "port", "stead", "wick", "gate", "dale"]
TRADES = ["baker", "sailor", "weaver", "painter", "doctor", "miner", "judge", "poet", "potter", "farmer"]
GOODS = ["salt", "wool", "glass", "cheese", "copper", "honey", "silk", "timber", "paper", "wine"]
RIVERS = ["Amber", "Silver", "Willow", "Raven", "Otter", "Crystal", "Falcon", "Maple", "Shadow", "Swan"]
HELD_OUT = 0.25


@dataclass(frozen=True)
class Fact:
    section: str
    text: str  # the first sentence gives nothing away, so a summary is no substitute for the passage
    question: str
    phrase: str = ""  # names the answer inside a longer question


PERSON = {
    "town": Fact("Birth", "A winter child. {} was born in {}.", "Where was {} born?", "the birthplace of {}"),
    "trade": Fact("Work", "A long career. {} worked as a {}.", "What was the job of {}?"),
    "teacher": Fact("School", "A keen pupil. {} was taught by {}.", "Who taught {}?", "the teacher of {}"),
}
TOWN = {
    "river": Fact("River", "A green valley. {} lies on the river {}.", "On which river is {}?"),
    "good": Fact("Trade", "A busy market. {} is known for its {}.", "What is {} known for?"),
}
FACTS = PERSON | TOWN
Entities = dict[str, dict[str, str]]  # a name, and its value for each of its facts


def write_world(folder: Path, people: int, hops: int, seed: int) -> None:
    """Writes corpus.jsonl, train.jsonl and test.jsonl. No entity of a test question is in a training one."""
    rng = random.Random(seed)
    surnames = ["".join(parts) for parts in product(STEMS, FAMILY_ENDINGS)]
    names = rng.sample([" ".join(parts) for parts in product(FIRST, surnames)], people)
    towns = rng.sample(["".join(parts) for parts in product(STEMS, TOWN_ENDINGS)], people * 2 // 5)
    person_cut, town_cut = (max(2, round(len(group) * HELD_OUT)) for group in (names, towns))
    regions = {
        "test": _region(names[:person_cut], towns[:town_cut], rng),
        "train": _region(names[person_cut:], towns[town_cut:], rng),
    }
    files = {"corpus": [row for region in regions.values() for row in _articles(region)]}
    for split, region in regions.items():
        files[split] = [row for name in region for row in _questions(region, name, name, [], hops)]
        rng.shuffle(files[split])
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _region(names: list[str], towns: list[str], rng: random.Random) -> Entities:
    entities: Entities = {town: {"river": rng.choice(RIVERS), "good": rng.choice(GOODS)} for town in towns}
    for name in names:
        teacher = rng.choice([other for other in names if other != name])
        entities[name] = {"town": rng.choice(towns), "trade": rng.choice(TRADES), "teacher": teacher}
    return entities


def _articles(entities: Entities) -> Iterator[dict]:
    for name, values in entities.items():
        for key, value in values.items():
            yield {
                "id": f"{name}/{key}",
                "title": name,
                "summary": "A person." if key in PERSON else "A town.",
                "section": FACTS[key].section,
                "text": FACTS[key].text.format(name, value),
            }


def _questions(entities: Entities, name: str, mention: str, chain: list[str], hops: int) -> Iterator[dict]:
    """Every question about `name`, whom the passages in `chain` lead to and `mention` describes."""
    for key, value in entities[name].items():
        if key == "teacher" and chain:
            continue  # could lead back to where it began
        supporting = [*chain, f"{name}/{key}"]
        yield {
            "id": " > ".join(supporting),
            "data_source": f"{len(supporting)}-hop",
            "question": FACTS[key].question.format(mention),
            "golden_answers": [value],
            "supporting_ids": supporting,
        }
        if FACTS[key].phrase and len(supporting) < hops:
            yield from _questions(entities, value, FACTS[key].phrase.format(mention), supporting, hops)
