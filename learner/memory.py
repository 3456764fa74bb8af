"""How much memory a learner rank needs, from the model's config alone, and the passes that fit in it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn
from transformers import AutoConfig

from deepcontrol_core.kernels import PLAIN_ATTENTION_KEYS
from deepcontrol_core.settings import Settings
from deepcontrol_models.loading import build_empty, layer_config, own_attention, text_tower
from learner.probe import why_not_packed
from learner.ranks import text_layers
from learner.recurrent import MOST_KEPT, mixers

SAMPLED_SHARE = 0.25  # of a pack's tokens; about an eighth is usual
PACK_SIZES = (16384, 8192, 4096, 2048, 1024)  # beyond the first, sharing the prompt saves nothing more
CPU_PACK = 4096  # larger tensors come fresh from the kernel each time, which costs more than sharing saves
USABLE = {"cuda": 0.85, "cpu": 0.4}  # on a CPU, the engine and the retriever need theirs
USUAL_GPU = 80e9  # assumed until a machine with a GPU has started


@dataclass(frozen=True)
class Memory:
    """In bytes, for one rank."""

    pack_tokens: int
    recomputed: int  # layers whose activations are computed again in the backward pass
    resident: float  # what stays on the device between steps, and while they are published
    engine: float  # the least that an engine beside it needs
    state: float  # weights, gradients and optimiser moments, during a step
    activations: float  # for the largest pack
    checkpoint: float  # on disk, for all ranks together
    room: float  # what the plan had to fit in
    why_not_packed: str | None = None  # set if each episode needs a pass of its own

    @property
    def total(self) -> float:
        return self.state + self.activations

    @property
    def leaves_engine_room(self) -> bool:
        return self.resident + self.engine <= self.room


def room_here(settings: Settings, ranks: int, gpu: float | None = None) -> float:
    """Returns the bytes that one rank may use on this machine, or on a GPU of the given size."""
    if settings.device != "cuda":
        return USABLE["cpu"] * psutil.virtual_memory().total / ranks
    total = gpu or (
        torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else USUAL_GPU
    )
    stays_awake = settings.rollout.colocate and settings.train.max_staleness
    return total * (USABLE["cuda"] - ((settings.rollout.gpu_memory or 0) if stays_awake else 0))


def _layer_bytes(model: Any, width: int) -> float:
    """Returns what one layer keeps of one token for the backward pass. `width` is a number's bytes."""
    config = layer_config(model.config)
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None)
    head = getattr(config, "head_dim", None) or hidden // heads
    queries, keys = heads * head, (key_heads or heads) * head
    inner = int(np.max(getattr(config, "intermediate_size", None) or 4 * hidden))
    if experts := getattr(config, "num_experts_per_tok", 0):
        inner = max(inner, experts * (getattr(config, "moe_intermediate_size", inner) + hidden))
    normalises_heads = any(name.endswith(".q_norm") for name, _ in model.named_modules())
    norms = 16 * hidden + (4 + width) * (queries + keys) * normalises_heads
    attention, layers = 4.0 * width * queries, text_layers(model)
    if parts := [part for layer in layers for part in mixers(layer)]:
        # This fits a trace of Qwen3.5's linear attention in plain torch, without fused kernels.
        values = getattr(getattr(parts[0], "out_proj", None), "in_features", hidden)
        share = len(parts) / len(layers)
        attention = (1 - share) * attention + share * MOST_KEPT * (52 + 20 * width) * values
    return norms + attention + width * (4 * hidden + 4 * inner)


def plan_memory(settings: Settings, ranks: int, room: float) -> Memory:
    """What the settings leave open: the largest pack, and the least recomputation, that fit in `room`."""
    s, config = settings.learner, AutoConfig.from_pretrained(settings.model)
    model, unpacked = build_empty(config), why_not_packed(config)
    is_eager = "eager" in (own_attention(config), model.config._attn_implementation)
    config = layer_config(config)
    parameters, hidden, layers = model.num_parameters(), config.hidden_size, config.num_hidden_layers
    width = 2 if settings.dtype == "bfloat16" else 4
    networks = 2 if s.algorithm == "ppo" and s.critic == "separate" else 1

    # Each network keeps a weight and two moments; they take turns to hold gradients.
    if s.lora:
        modules = list(text_tower(model).base_model.modules())
        sides = [sum(module.weight.shape) for module in modules if isinstance(module, nn.Linear)]
        owned = (item for module in modules for item in module.named_parameters("", False))
        experts = [stack for name, stack in owned if "proj" in name and stack.dim() == 3]
        sides += [len(stack) * sum(stack.shape[1:]) for stack in experts]
        # PEFT adds the adapters of experts to a copy of their weights, which a layer keeps.
        copies = width * sum(stack.numel() for stack in experts) / layers
        trained = s.lora * sum(sides)
        kept, working = width * parameters + 12 * networks * trained, 4.0 * trained
    else:
        trained, copies = parameters, 0
        kept, working = parameters * (12 * networks + (width if s.kl else 0)) / ranks, 4 * parameters / ranks
        if s.offload and settings.device == "cuda":
            kept = working = 0
        if ranks > 1 or s.offload:  # gathered, with their gradients: the embeddings and the head
            working += (width + 4) * 2 * config.vocab_size * hidden
        elif width == 2:
            working += width * parameters

    layer = _layer_bytes(model, width)
    heads = getattr(config, "num_attention_heads", 0)
    if unpacked and is_eager:  # It keeps its attention weights, before and after the softmax.
        layer += heads * settings.protocol.episode_tokens * (4 + width)
    elif width == 2 and settings.device == "cpu":  # Short contexts keep their attention weights.
        layer += heads * min(settings.protocol.episode_tokens, PLAIN_ATTENTION_KEYS)

    def activations(pack: int, recomputed: int) -> float:
        held = layers - recomputed + (2 if recomputed else 1)
        token = layer * held + 4 * hidden * recomputed + SAMPLED_SHARE * 3 * width * config.vocab_size
        return token * max(pack, longest) + copies * held

    longest, free = settings.protocol.episode_tokens, room - kept - working
    counts = {None: range(layers + 1), True: [layers], False: [0]}[s.recompute]
    sizes = [size for size in PACK_SIZES if size >= longest] or [longest]
    pack = s.pack_tokens or next((size for size in sizes if activations(size, counts[0]) <= free), sizes[-1])
    if settings.device == "cpu" and not s.pack_tokens:
        pack = min(pack, CPU_PACK)
    if unpacked:
        pack = longest
    recomputed = next((count for count in counts if activations(pack, count) <= free), counts[-1])
    has_warm_reference = settings.warm_start.episodes and (s.kl or s.lora)
    return Memory(
        pack,
        recomputed,
        kept + width * parameters * (settings.rollout.sync != "store"),  # CUDA IPC shares a whole copy.
        1.25 * width * parameters,
        kept + working,
        activations(pack, recomputed),
        12 * networks * trained + (width * parameters if has_warm_reference else 0),
        room,
        unpacked,
    )
