"""The HotpotQA, MuSiQue and SQuAD layouts, which hold questions together with their paragraphs."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from deepcontrol_core.errors import UserError
from deepcontrol_core.tables.cells import Row, Rows, as_text, make_row

UNASKED = {"unasked": True}  # marks the row of a paragraph without questions


class Context(NamedTuple):
    title: str
    text: str
    supports: bool  # the row's question

    @property
    def id(self) -> str:
        """The same for the question reader and the corpus reader, so that recall can be measured."""
        return f"{self.title}#{hashlib.sha256(self.text.encode()).hexdigest()[:8]}"


@contextmanager
def _layout(place: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{place}: its paragraphs are not laid out as in HotpotQA, MuSiQue or SQuAD ({error!r}). "
            "Correct that field, or remove it."
        ) from None


def unnest(rows: Rows) -> Rows:
    """SQuAD's articles become a row for each question, and one for each paragraph that has none."""
    for place, row in rows:
        if not isinstance(row.get("data"), list) or "question" in row or "text" in row:
            yield place, row
            continue
        for number, item in enumerate(row["data"], 1):
            within = f"{place}, data item {number}"
            with _layout(within):
                if "paragraphs" not in item or "question" in item:
                    yield within, make_row(item)
                    continue
                for paragraph in item["paragraphs"]:
                    shared = {"title": item.get("title"), "context": paragraph["context"]}
                    for question in paragraph.get("qas") or [UNASKED]:
                        yield within, shared | question


def contexts(place: str, row: Row) -> list[Context]:
    """The paragraphs that come with a question; none for other rows."""
    context, paragraphs = row.get("context"), row.get("paragraphs")
    found: list[tuple[Any, Any, Any]] = []
    with _layout(place):
        if isinstance(paragraphs, list) and any(isinstance(p, dict) for p in paragraphs):
            found = [(p["title"], p["paragraph_text"], p.get("is_supporting")) for p in paragraphs]
        elif isinstance(context, str):
            found = [(as_text(place, row.get("title")).replace("_", " "), context, True)]
        elif (isinstance(context, dict) and "title" in context) or (
            isinstance(context, list) and any(isinstance(pair, list) for pair in context)
        ):
            facts = row.get("supporting_facts") or []
            titles = facts["title"] if isinstance(facts, dict) else [title for title, _ in facts]
            if isinstance(context, dict):  # the Hub's copies hold columns where the originals hold pairs
                context = zip(context["title"], context.get("sentences") or context["content"], strict=True)
            found = [(title, " ".join(map(str.strip, text)), title in titles) for title, text in context]
    return [Context(as_text(place, title), as_text(place, text), bool(s)) for title, text, s in found]
