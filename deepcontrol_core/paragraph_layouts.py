"""Brings a row's paragraphs to where the HotpotQA and MuSiQue readers look for them."""

from typing import Any

from deepcontrol_core.tables.cells import Row

# FlashRAG keeps each data set's own fields under `metadata`.
_FROM_METADATA = ("context", "supporting_facts", "paragraphs", "question_decomposition")
PARAGRAPH_FIELDS = ("title", *_FROM_METADATA[:3], *(f"metadata.{name}" for name in _FROM_METADATA))


def with_paragraphs(row: Row) -> Row:
    """Returns the row with its paragraphs at the top, and their text under MuSiQue's name for it."""
    if isinstance(metadata := row.get("metadata"), dict):
        lifted = {name: metadata[name] for name in _FROM_METADATA if metadata.get(name)}
        # FlashRAG's MuSiQue has only the supporting paragraphs, each with the step that it answers.
        if isinstance(steps := lifted.pop("question_decomposition", None), list):
            found = (step.get("support_paragraph") for step in steps if isinstance(step, dict))
            lifted.setdefault(
                "paragraphs", [p | {"is_supporting": True} for p in found if isinstance(p, dict)]
            )
        row = lifted | row
    if isinstance(paragraphs := row.get("paragraphs"), list):
        row = row | {"paragraphs": [_renamed(paragraph) for paragraph in paragraphs]}
    return row


def _renamed(paragraph: Any) -> Any:
    has_text = isinstance(paragraph, dict) and "text" in paragraph
    return {"paragraph_text": paragraph["text"]} | paragraph if has_text else paragraph
