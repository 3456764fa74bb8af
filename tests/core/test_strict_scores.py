import pytest

from deepcontrol_core.scores import exact_match, f1
from deepcontrol_core.strict_scores import strict_em, strict_f1


def pairs(text):
    return [
        tuple(pair.split(" ~ ")) for line in text.strip().splitlines() for pair in line.strip().split("   ")
    ]


@pytest.mark.parametrize(
    ("said", "gold"),
    [
        *pairs("""
        yes no ~ yes   yes no ~ no   no, yes ~ no   true/false ~ true   A or B ~ A   A or B ~ B
        Lund or Bergen ~ Lund   Lund/Bergen ~ Lund   Lund; Bergen ~ Lund   Lund and Bergen ~ Lund
        Lund, Bergen, Turku ~ Lund   Lund, Bergen ~ Bergen   Lund (maybe Bergen) ~ Lund   not Lund ~ Lund
        Ada King or Ada Byron ~ Ada King   1907 1908 ~ 1907   1907-1912 ~ 1907   May June 1907 ~ May 1907
        """),
        ("Lund\nBergen", "Lund"),
    ],
)
def test_hedges_earn_nothing(said, gold):
    assert strict_f1(said, [gold]) == strict_em(said, [gold]) == 0


def test_an_ambiguous_date_is_either_day_as_the_gold_answer_and_a_hedge_as_the_prediction():
    for day in ("3 April 1907", "March 4, 1907", "03.04.1907"):
        assert strict_f1(day, ["03/04/1907"]) == strict_em(day, ["03/04/1907"]) == 1
        assert strict_f1("03/04/1907", [day]) == 0
    assert strict_em("03.04.1907", ["3 April 1907"]) == 1
    assert strict_f1("5 April 1907", ["03/04/1907"]) == 0


@pytest.mark.parametrize("count", [3, 5, 20])
def test_a_run_of_bare_guesses_earns_no_more_than_one_guess(count):
    guesses = [letter * 4 for letter in "bcdefghijklmnopqrstu"[:count]]
    assert sum(strict_f1(" ".join(guesses), [gold]) for gold in guesses) == pytest.approx(1)


def test_naming_both_options_of_a_question_earns_nothing():
    question = "Who was born first, Ada King or Mary Somerville?"
    for gold in ("Ada King", "Mary Somerville"):
        for said in ("Ada King Mary Somerville", "Ada King, Mary Somerville", "King Somerville"):
            assert strict_f1(said, [gold], question) == 0
        assert strict_f1(gold.split()[1], [gold], question) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("one", "other"),
    pairs("""
    -7 ~ 7   -7 °C ~ 7 °C   2.5 ~ 25   2.0 ~ 20   3e-4 ~ 3e4   C ~ C++   C# ~ C++   F# ~ F   A+ ~ A-   A- ~ A
    < ~ <=   == ~ !=   --force ~ force   __init__ ~ init   Python 3.10 ~ Python 3.1   1.2.3 ~ 12.3
    3-1 ~ 1-3   1/3 ~ 3/1   6 May 1907 ~ 7 May 1907   03/04/1907 ~ 04/03/1907   5 million ~ 5 billion
    0042 ~ 42
    """),
)
def test_signs_symbols_and_values_count(one, other):
    assert strict_f1(one, [other]) == strict_f1(other, [one]) == strict_em(one, [other]) == 0


@pytest.mark.parametrize(
    ("one", "other"),
    pairs("""
    May 6, 1907 ~ 6 May 1907   1907-05-06 ~ the 6th of May, 1907   Sept. 25, 1907 ~ 25/09/1907
    9/25/1907 ~ 25.09.1907   Jan 1907 ~ January 1907   July Fourth ~ 4 July   1907年5月6日 ~ 1907-05-06
    12,000 ~ 12000   12 000 ~ twelve thousand   1.5 million ~ 1,500,000   2.50 ~ 2.5   .5 ~ ½   4.0 ~ four
    two hundred and forty-one ~ 241   3e-4 ~ 0.0003   −7 ~ minus 7   +7 ~ 7   21st ~ twenty-first
    40% ~ 40 per cent   $1.10 ~ 1.1 dollars   1907–12 ~ 1907 - 12   B-29 ~ B - 29   U.S. ~ US   e-mail ~ email
    The Hague ~ hague.   O’Neill ~ O'Neill   R&D ~ R and D   **Lund** ~ "Lund"   Lund, Sweden ~ Lund Sweden
    """),
)
def test_usual_spellings_are_the_same_answer(one, other):
    assert strict_f1(one, [other]) == strict_f1(other, [one]) == strict_em(one, [other]) == 1


@pytest.mark.parametrize(
    ("said", "gold", "score"),
    [
        ("King", "Ada King", 2 / 3),
        ("Lund, Sweden", "Lund", 2 / 3),
        ("1907", "May 6, 1907", 1 / 2),
        ("6 May 1907", "1907", 1 / 3),
        ("5 km (3.1 mi)", "5 km", 2 / 3),
        ("salt and iron", "salt, iron and wool", 4 / 5),
        ("40", "40%", 2 / 3),
        ("北京", "北京市", 4 / 5),
    ],
)
def test_partial_answers_earn_partial_f1(said, gold, score):
    assert strict_f1(said, ["Bergen", gold]) == pytest.approx(score)
    assert strict_em(said, [gold]) == 0


@pytest.mark.parametrize(
    "gold", ["The The", "*", "?", "/", "A", "To Be or Not to Be", "yes and no", "9" * 5000]
)
def test_any_gold_answer_matches_itself_and_not_silence(gold):
    assert strict_f1(gold, [gold]) == strict_em(gold, [gold]) == 1
    assert strict_f1(None, [gold]) == strict_f1("", [gold]) == strict_em(None, [gold]) == 0


def test_the_published_scores_keep_their_values():
    assert f1("yes no", ["yes"]) == pytest.approx(2 / 3)
    assert exact_match("-7", ["7"]) == exact_match("C", ["C++"]) == 1
