"""Exact match and F1 for rewards: hedges earn nothing, symbols count, and spellings of a value are equal."""

from collections import Counter
from collections.abc import Sequence

import regex

from deepcontrol_core.scores import fold
from deepcontrol_core.spellings import Token, readings, tokens

# These words offer a second answer or take the first one back, unless the gold answer has them too.
_HEDGES = {"or", "either", "nor", "not", "vs", "versus", "maybe", "perhaps", "possibly", "或"}
_OPPOSITES = ({"yes", "no"}, {"true", "false"})
_QUALIFIERS = {",", "("}


def strict_em(prediction: str | None, answers: Sequence[str]) -> float:
    """Returns 1 if the prediction is one of the answers, in any usual spelling, and otherwise 0."""
    said = _identity(prediction or "")
    return float(
        bool(said) and any(said == _identity(gold) for answer in answers for gold in readings(answer))
    )


def strict_f1(prediction: str | None, answers: Sequence[str], question: str = "") -> float:
    """Returns the best F1 against any of the answers, or 0 for a hedge or a wrong value.

    Against "Ada Lovelace", "Lovelace" earns 2/3 and "Lovelace or Babbage" earns 0. Given a question that
    offers a choice, a prediction that names both options earns 0 however it joins them.
    """
    if strict_em(prediction, answers):
        return 1.0
    said = tokens(prediction or "")
    golds = [tokens(gold) for answer in answers for gold in readings(answer)]
    if _rivals(question, golds) & set(_words(said)):
        return 0.0
    return max((_f1(said, gold) for gold in golds), default=0.0)


def _identity(text: str) -> str:
    """Returns a text that equal answers share, such as "e-mail" and "email", but not "1 2" and "12"."""
    joined = "".join(
        f" {token.text} " if token.kind in ("number", "day") else token.text
        for token in tokens(text)
        if token.kind != "separator" or token.text == "and"
    )
    return joined or fold(text).strip()


def _words(answer: Sequence[Token]) -> list[str]:
    return [token.text for token in answer if token.kind != "separator"]


def _f1(said: list[Token], gold: list[Token]) -> float:
    words, wanted = Counter(_words(said)), Counter(_words(gold))
    extra = words.keys() - wanted.keys()
    if not wanted or extra & _HEDGES or any(pair <= words.keys() and pair & extra for pair in _OPPOSITES):
        return 0.0
    committed = _committed(said, gold) if extra else said
    # A value in brackets with its own unit, as in "5 km (3.1 mi)", restates the answer.
    rest = said[len(committed) :]
    is_restated = rest[:1] == [Token("(", "separator")] and any(token.kind == "word" for token in rest)
    if _has_wrong_value(committed if is_restated else said, gold):
        return 0.0
    shared = (Counter(_words(committed)) & wanted).total()
    if words.total() > 2 * wanted.total():
        # F1 would pay 1/2 for three guesses with only spaces between them, and one guess is worth 1/3.
        return shared / words.total()
    return 2 * shared / (words.total() + wanted.total())


def _has_wrong_value(said: list[Token], gold: list[Token]) -> bool:
    """Returns whether the prediction has a number, day or month other than those of the gold answer."""
    is_list = any(token.kind == "separator" for token in gold)
    for kind in ("number", "day", "month"):
        if wanted := [token for token in gold if token.kind == kind]:
            # Outside a list the order counts, as in a score of 3-1. Each look-up consumes the iterator.
            allowed = set(wanted) if is_list else iter(wanted)
            if not all(token in allowed for token in said if token.kind == kind):
                return True
    return False


def _committed(said: list[Token], gold: list[Token]) -> list[Token]:
    """Returns the part of a prediction that may earn, which is none of a list longer than the gold one.

    One last item after a comma or in brackets is taken for a qualifier, as in "Paris, France". It earns
    nothing, so a second guess in that place can only lower the score.
    """
    surplus = _item_breaks(said)[len(_item_breaks(gold)) :]
    if not surplus:
        return said
    return said[: surplus[0]] if len(surplus) == 1 and said[surplus[0]].text in _QUALIFIERS else []


def _item_breaks(answer: list[Token]) -> list[int]:
    """Returns the positions of the separators that stand between two items."""
    words = [at for at, token in enumerate(answer) if token.kind != "separator"]
    return [at - 1 for at in words[1:] if answer[at - 1].kind == "separator"]


def _rivals(question: str, golds: list[list[Token]]) -> set[str]:
    """Returns the words of the wrong option in a question like "Who is older, Ada or Charles?"."""
    before, choice, after = question.rpartition(" or ")
    if not choice:
        return set()
    right = {word for gold in golds for word in _words(gold)}
    first, second = _words(tokens(before)), _words(tokens(after))
    # Nothing marks where the first option begins, unless a clause ends there.
    clauses = regex.split(r"[,:?] ", before)
    first_option = _words(tokens(clauses[-1])) if len(clauses) > 1 else first[-1:]
    if right & {*first[-1:]} or any(gold and {*_words(gold)} <= {*first_option} for gold in golds):
        return set(second) - right
    return set(first_option) - right if right & {*second[:1]} else set()
