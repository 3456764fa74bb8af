"""A reward of your own, with named parts. Set `reward.function=examples.reward:brief`."""

from deepcontrol_core.records import Trajectory
from deepcontrol_core.scores import f1


async def brief(episode: Trajectory) -> dict[str, float]:
    """Pays for the answer, and charges for each search."""
    gold = episode.request.question.golden_answers
    return {"answer": f1(episode.answer, gold), "searching": -0.05 * len(episode.steps)}
