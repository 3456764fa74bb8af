import json
import random

import pytest
from typer.testing import CliRunner

from deepcontrol.commands.data import app
from deepcontrol_core.scores import contains_answer, exact_match, f1, normalize

WORDS = (
    "the The a An Paris paris, U.S. us 1,000 1000 3.5 (band) rock-and-roll O'Neil O’Neil "
    "1986–2013 Röntgen “quoted” theatre an-the & $5 50% 6½ ... café. \t"
)


def test_english_scores_equal_those_of_torchmetrics():
    from torchmetrics.functional.text import squad

    rng = random.Random(0)
    words = WORDS.split(" ")
    exact = 0
    for _ in range(1000):
        said, *answers = (" ".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(4))
        answers = [answer for answer in answers if normalize(answer)] or ["Paris"]
        target = {"id": "0", "answers": {"text": answers, "answer_start": [0] * len(answers)}}
        theirs = squad({"id": "0", "prediction_text": said}, target)
        assert exact_match(said, answers) == theirs["exact_match"] / 100, (said, answers)
        assert f1(said, answers) == pytest.approx(float(theirs["f1"]) / 100, abs=1e-6), (said, answers)
        exact += exact_match(said, answers)
    assert 10 < exact < 990


@pytest.mark.parametrize(
    ("said", "answers", "em", "overlap"),
    [
        ("Paris, France", ["Lyon", "Paris"], 0, 2 / 3),
        ("new new york", ["New York"], 0, 0.8),
        (None, ["Paris"], 0, 0),
        ("Paris", [], 0, 0),
        ("北京。", ["北京"], 1, 1),
        ("“北京市”", ["北京"], 0, 0.8),
        ("１９９８年", ["1998 年"], 1, 1),
        ("東京タワー", ["東京"], 0, 4 / 7),
        ("กรุงเทพ", ["กรุงเทพมหานคร"], 0, 2 / 3),
        ("«МОСКВА»", ["Москва"], 1, 1),
        ("दिल्ली।", ["नई दिल्ली"], 0, 2 / 3),
        ("Cafe\u0301", ["café"], 1, 1),
    ],
)
def test_worked_examples(said, answers, em, overlap):
    assert exact_match(said, answers) == em
    assert f1(said, answers) == pytest.approx(overlap)


@pytest.mark.parametrize("alias", ["The", "The The", "A+", "*", ""])
def test_an_alias_that_normalises_to_nothing_rewards_only_itself(alias):
    for said in (None, "", " ", ".", "an"):
        assert exact_match(said, [alias]) == f1(said, [alias]) == 0
    assert exact_match(alias.lower(), [alias]) == f1(alias.lower(), [alias]) == bool(alias)
    assert not contains_answer("the text", [alias])


@pytest.mark.parametrize(
    ("text", "answer", "found"),
    [
        ("A Paris-based firm", "Paris", True),
        ("“Paris’s” mayor", "paris", True),
        ("A Parisian firm", "Paris", False),
        ("born in the U.S., he", "the US", True),
        ("in 1986–2013", "1986-2013", True),
        ("about 3.5 or 1,300 tons", "3", False),
        ("York is new", "New York", False),
        ("中国的首都是北京。", "北京", True),
    ],
)
def test_an_answer_is_found_as_whole_words(text, answer, found):
    assert contains_answer(text, ["Lyon", answer]) is found


def test_scores_of_random_text_are_symmetric_and_bounded():
    rng = random.Random(1)
    for _ in range(1000):
        one, other = ("".join(rng.choices("ab the .-’北京タ。ก ุя", k=rng.randrange(8))) for _ in range(2))
        assert 0 <= exact_match(one, [other]) <= f1(one, [other]) == f1(other, [one]) <= 1
        assert exact_match(one, [other, one]) == bool(one.strip())


def test_score_counts_a_missing_prediction_as_wrong(tmp_path):
    path = tmp_path / "predictions.csv"
    path.write_text("Prediction,Golden Answers\nthe Louvre,Orsay|Louvre\nParis France,Paris\n,Rome\n")
    result = CliRunner().invoke(app, ["score", str(path), "--json"])
    assert json.loads(result.stdout) == pytest.approx({"em": 1 / 3, "f1": 5 / 9, "count": 3})


def test_score_refuses_a_file_without_predictions(tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text('{"question": "Where?", "golden_answers": ["Rome"]}\n')
    assert "line 1: no 'prediction'" in str(CliRunner().invoke(app, ["score", str(path)]).exception)
