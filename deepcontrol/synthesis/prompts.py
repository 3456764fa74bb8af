"""What the writer is asked. Each prompt is a short conversation whose examples are invented."""

from deepcontrol.synthesis.spans import Span

_ASK = (
    "Write one short question about the text, whose answer is the given one. Use your own words. Name the "
    "subject, so that someone who has not seen the text can understand the question.\n\n"
)
_ASK_EXAMPLES = (
    (
        "Lenz ferry",
        "After the storm of 1931, it was rebuilt by Ida Brandt with timber from the north.",
        "Ida Brandt",
        "Who rebuilt the Lenz ferry?",
    ),
    (
        "Marsh cabbage",
        "The leaves are bitter when raw, so cooks usually soak them in salted milk.",
        "salted milk",
        "What are marsh cabbage leaves soaked in before cooking?",
    ),
    (
        "Kestrel > Settings",
        "Unless it is told otherwise, the server drops idle connections after 45 seconds.",
        "45 seconds",
        "How long does Kestrel keep an idle connection open?",
    ),
    (
        "Arlo tunnel",
        "Work stopped for two winters because the lower shaft had flooded.",
        "because the lower shaft had flooded",
        "Why was the building of the Arlo tunnel interrupted?",
    ),
    (
        "Harbour Bank",
        "Its first branch abroad opened in Ghent, where many of its customers traded.",
        "Ghent",
        "In which city did Harbour Bank start its first foreign branch?",
    ),
)
_DESCRIBE = "Describe the name in a few words from the text, without using the name.\n\n"
_DESCRIBE_EXAMPLES = (
    ("Lenz ferry", _ASK_EXAMPLES[0][1], "Ida Brandt", "the person who rebuilt the Lenz ferry"),
    (
        "Harbour Bank",
        _ASK_EXAMPLES[4][1],
        "Ghent",
        "the city where Harbour Bank opened its first branch abroad",
    ),
    (
        "Kestrel",
        "Its logs are stored in Tinbox by default.",
        "Tinbox",
        "the system that stores Kestrel's logs",
    ),
)
_READ = "Answer the question with a few words that are copied from the text.\n\n"


def ask(place: str, span: Span) -> list[str]:
    return _conversation(_ASK, "Answer", _ASK_EXAMPLES, (place, span.sentence, span.answer))


def describe(place: str, span: Span) -> list[str]:
    return _conversation(_DESCRIBE, "Name", _DESCRIBE_EXAMPLES, (place, span.sentence, span.answer))


def read(place: str, span: Span, question: str) -> list[str]:
    examples = tuple((topic, text, asked, answer) for topic, text, answer, asked in _ASK_EXAMPLES)
    return _conversation(_READ, "Question", examples, (place, span.context, question))


def recall(question: str) -> list[str]:
    return [f"Question: {question}\nReply with the answer alone, in a few words."]


def _conversation(
    task: str, label: str, examples: tuple[tuple[str, ...], ...], own: tuple[str, ...]
) -> list[str]:
    def case(topic: str, text: str, labelled: str) -> str:
        return f"Topic: {topic}\nText: {text}\n{label}: {labelled}"

    texts = [text for *given, reply in examples for text in (case(*given), reply)]
    return [task + texts[0], *texts[1:], case(*own)]
