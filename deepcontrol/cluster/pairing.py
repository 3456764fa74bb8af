"""Puts rollout worker i and learner rank i on the same GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deepcontrol.cluster.layout import Layout

Places = list[dict[str, Any]]  # Ray's options for each actor


@contextmanager
def actor_places(layout: Layout) -> Iterator[tuple[Places, Places]]:
    """The workers' and the ranks'. Given only half a GPU each, Ray might put two ranks on one."""
    if not layout.settings.rollout.colocate:
        yield [layout.worker_options] * layout.workers, [layout.learner_options] * layout.ranks
        return
    options, count = layout.worker_options, layout.ranks
    selector = options.get("label_selector")
    group = placement_group(
        [{"GPU": 1, "CPU": 2 * options["num_cpus"]}] * count,
        bundle_label_selector=[selector] * count if selector else None,
    )
    shares = {name: options[name] for name in ("num_cpus", "num_gpus")}
    places = [
        shares | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, i)} for i in range(count)
    ]
    try:
        yield places, places
    finally:
        remove_placement_group(group)
