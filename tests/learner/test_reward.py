import pytest

from deepcontrol_core.records import Question, SearchStep
from deepcontrol_core.settings import RewardSettings
from learner.reward import assign_rewards, score
from learner.samples import Sample
from tests.support import make_trajectory

GOLD = Question("0", "?", ("Oslo", "the old town hall"))


def episode(*turns, answer=None, settings=RewardSettings(), ignored=(), steps=()):  # noqa: B008
    trajectory = make_trajectory([(action, 2, 0.0, *rest) for action, *rest in turns], question=GOLD)
    for index, turn in enumerate(trajectory.turns):
        turn.argument = answer if index == len(turns) - 1 else "Bergen"
        turn.complied = False if index in ignored else None
    trajectory.steps = list(steps)
    assign_rewards(trajectory, settings)
    return trajectory


def test_reward_by_hand():
    assert episode(["answer"], answer="OSLO!").reward == 1
    assert episode(["answer"], answer="town hall").reward == pytest.approx(0.8)
    assert episode(["answer"], answer="Bergen").reward == 0.1
    assert episode(["search"]).reward == 0
    assert episode(["malformed"], ["answer"], answer="Oslo").reward == pytest.approx(0.8)
    assert episode(["malformed"], ["answer"], answer="Oslo", ignored=[1]).reward == pytest.approx(0.6)
    assert episode(*[["malformed"]] * 5).reward == pytest.approx(-0.4)
    assert episode(["answer"], answer="town hall", settings=RewardSettings(score="em", floor=0)).reward == 0


def test_an_overruled_answer_earns_what_it_would_have():
    turns = ["malformed"], ["answer", "continue"], ["malformed"], ["answer"]
    trajectory = episode(*turns, answer="Oslo")
    assert [turn.reward for turn in trajectory.turns] == pytest.approx([0, 0.1 - 0.2, 0, 1 - 0.4])


def test_dense_reward_pays_useful_steps_and_never_irrelevant_ones():
    dense = RewardSettings(utility_weight=0.5)

    def rewards(*scores):
        steps = [
            SearchStep("", [i], [], [], n, effectiveness=e, utility=(n + e) / 2)
            for i, (n, e) in enumerate(scores)
        ]
        trajectory = episode(
            *[["search"]] * len(steps), ["answer"], answer="Oslo", settings=dense, steps=steps
        )
        return [turn.reward for turn in trajectory.turns]

    assert rewards((0.6, 1.0)) == pytest.approx([0.4, 1])
    assert sum(rewards((1, 0), (0.6, 1.0), (1, 0), (1, 0))) == pytest.approx(1.4)


def test_the_default_reward_pays_no_hedge():
    assert episode(["answer"], answer="Oslo or Bergen").reward == RewardSettings.floor
    assert episode(["answer"], answer="Oslo or Bergen", settings=RewardSettings(score="f1")).reward == 0.5


@pytest.mark.parametrize(
    ("answer", "complied", "imitated"), [("Oslo", False, 0), ("Oslo", True, 1), ("Rome", True, 0)]
)
def test_retold_tokens_earn_what_they_would_unguided_and_a_wrong_answer_is_not_imitated(
    answer, complied, imitated
):
    guided = episode(["search"], ["search", "stop"], ["answer"], answer=answer)
    guided.turns[-1].complied = complied
    assign_rewards(guided, RewardSettings(), retold=True)
    assert guided.reward == episode(["search"], ["answer"], answer=answer).reward
    assert Sample.of(guided, retold=True).imitation.max() == imitated


@pytest.mark.parametrize("name", ["strict_f1", "strict_em", "f1", "em"])
def test_every_score_pays_the_right_answer_alone(name):
    episode = make_trajectory([("answer", 1, 0.0)])
    for answer, expected in ("Tolvik", 1), ("Amber", 0):
        episode.turns[0].argument = answer
        assert score(episode, RewardSettings(score=name)) == expected
