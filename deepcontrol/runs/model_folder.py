"""Writes a trained policy as a Hugging Face model."""

import json
from pathlib import Path

from safetensors import safe_open
from transformers import AutoConfig, GenerationConfig

from actors.chat import Chat, load_tokenizer
from deepcontrol.agent.card import write_card
from deepcontrol_core.files import replacing_folder
from deepcontrol_core.records import Weights
from deepcontrol_core.settings import Settings


def export_model(weights: Weights, settings: Settings, folder: Path) -> None:
    """The policy exactly as the rollout workers run it, in the format that transformers and vLLM load."""
    with replacing_folder(folder) as draft:
        count, places = len(weights.shards), dict[str, str]()
        for index, shard in enumerate(weights.shards, 1):
            file = draft / (
                f"model-{index:05d}-of-{count:05d}.safetensors" if count > 1 else "model.safetensors"
            )
            file.write_bytes(shard.data)
            with safe_open(file, "numpy") as tensors:
                places |= dict.fromkeys(tensors.keys(), file.name)
        if count > 1:
            size = {"total_size": sum(shard.nbytes for shard in weights.shards)}
            (draft / "model.safetensors.index.json").write_text(
                json.dumps({"metadata": size, "weight_map": places})
            )
        AutoConfig.from_pretrained(settings.model, dtype=settings.dtype).save_pretrained(draft)
        tokenizer = load_tokenizer(settings.model)
        tokenizer.save_pretrained(draft)
        stop_tokens = Chat(tokenizer, settings.protocol).stop_tokens
        GenerationConfig(eos_token_id=sorted(stop_tokens)).save_pretrained(draft)
        write_card(settings, draft)
