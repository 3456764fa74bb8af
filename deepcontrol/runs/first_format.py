"""Works out which tensors a checkpoint of format 1 must hold, since it has no list of its files."""

from typing import Any

from deepcontrol.runs.model_folder import empty_model
from deepcontrol_core.settings import Settings

OPTIMISER_PARTS = ("step", "exp_avg", "exp_avg_sq")


def missing_state(settings: Settings, found: set[str]) -> list[str]:
    """Returns the tensors that a checkpoint of format 1 with these settings had, and `found` lacks."""
    from learner.networks import Critic, Policy

    s, model = settings.learner, empty_model(settings.model)
    critic = s.critic if s.algorithm == "ppo" else None
    wanted = []
    if (s.kl or s.lora) and settings.warm_start.episodes:
        wanted += [f"reference:{name}" for name, _ in Policy(model).named_parameters()]
    networks: dict[str, Any] = {"policy": Policy(model, critic == "shared")}
    if critic == "separate":
        networks["critic"] = Critic(model)
    trained = []
    for role, network in networks.items():
        for name, parameter in network.named_parameters():
            if not s.lora or name.startswith("head."):
                trained.append(f"{role}:{name}")
            elif parameter.ndim == 2 and ".layers." in name and _is_linear(network, name):
                stem = f"{role}:{name.removesuffix('.weight')}"
                trained += [f"{stem}.lora_{half}.default.weight" for half in "AB"]
    stepped = {key.partition("/")[0] for key in found if key.endswith(OPTIMISER_PARTS)}
    # The last shard may hold nothing but the optimiser's state for the last network's last weight.
    if any(name.startswith(f"{list(networks)[-1]}:") for name in stepped):
        stepped.update(trained[-1:])
    wanted += [f"{name}/weight" for name in trained]
    wanted += [f"{name}/{part}" for name in sorted(stepped) for part in OPTIMISER_PARTS]
    return [name for name in wanted if name not in found]


def _is_linear(network: Any, weight: str) -> bool:
    from torch import nn

    return isinstance(network.get_submodule(weight.rpartition(".")[0]), nn.Linear)
