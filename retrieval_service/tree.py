"""A source as its reader found it: a document, nested sections, and paragraphs as leaves."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Paragraph:
    id: str  # the corpus's own, where it has one
    text: str
    # The row's `contents` exactly as the corpus has it, title included.
    contents: str | None = field(default=None, compare=False)
    verbatim: bool = field(default=False, compare=False)  # whether it holds a block of code or maths


@dataclass
class Section:
    """A document is a section whose title is the document's."""

    title: str
    children: list[Section | Paragraph] = field(default_factory=list)
    summary: str | None = None  # the corpus's own
