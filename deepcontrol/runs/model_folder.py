"""Writes a trained policy as a Hugging Face model, and checks that a model's folder is whole."""

import json
import re
from pathlib import Path
from typing import Any

from deepcontrol.agent.card import MODEL, write_card
from deepcontrol.runs.tensor_files import tensor_names
from deepcontrol_core.errors import UserError
from deepcontrol_core.files import replacing_folder
from deepcontrol_core.records import Weights
from deepcontrol_core.settings import Settings

SHARD_INDEX = "model.safetensors.index.json"
WEIGHTS = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"


def export_model(weights: Weights, settings: Settings, folder: Path) -> None:
    """Writes the policy exactly as the rollout workers run it, for transformers and vLLM to load.

    An earlier export at that place is replaced, and files that someone has added to it stay.
    """
    from transformers import GenerationConfig

    from actors.chat import Chat, load_tokenizer

    require_replaceable(folder)
    with replacing_folder(folder, keep=lambda name: not re.fullmatch(WEIGHTS, name)) as draft:
        model_config(settings.model, dtype=settings.dtype).save_pretrained(draft)
        shards = [*weights.shards, *_buffers(settings)]
        count, places = len(shards), dict[str, str]()
        for index, shard in enumerate(shards, 1):
            name = f"model-{index:05d}-of-{count:05d}.safetensors" if count > 1 else "model.safetensors"
            (draft / name).write_bytes(shard.data)
            places |= dict.fromkeys(sorted(_tensors(draft / name)), name)
        if count > 1:
            size = {"total_size": sum(shard.nbytes for shard in shards)}
            (draft / SHARD_INDEX).write_text(json.dumps({"metadata": size, "weight_map": places}))
        tokenizer = load_tokenizer(settings.model)
        tokenizer.save_pretrained(draft)
        chat = Chat(tokenizer, settings.protocol)
        GenerationConfig(eos_token_id=sorted(chat.stop_tokens)).save_pretrained(draft)
        write_card(settings, chat, draft)


def _buffers(settings: Settings) -> list[Any]:
    """Returns shards of what the base model stores but never trains, such as Gemma 4's layer scales."""
    from deepcontrol_models.loading import load_model
    from learner.shards import to_shards

    empty = empty_model(settings.model)
    if not (names := empty.state_dict().keys() & dict(empty.named_buffers()).keys()):
        return []
    base = load_model(settings.model, "auto")
    return list(to_shards((name, base.get_buffer(name)) for name in sorted(names)))


def require_replaceable(folder: Path) -> None:
    if folder.is_symlink() or (folder.exists() and not MODEL.is_in(folder)):
        raise UserError(
            f"{folder} is the place for one of this run's models, but it is a link, or has no whole "
            f"{MODEL.record} to show that DeepControl wrote it. Move it away."
        )


def check_model(folder: Path) -> None:
    """Refuses a model with a missing, short or changed file. Other people's are checked as far as can be."""
    record = MODEL.read(folder) if (folder / MODEL.record).exists() else None
    if record and record["files"]:
        return MODEL.check(folder, record["files"])
    shards = {file.name for file in folder.glob("model.safetensors")}
    if not shards and (folder / SHARD_INDEX).exists():
        try:
            shards = set(json.loads((folder / SHARD_INDEX).read_bytes())["weight_map"].values())
        except ValueError, LookupError, TypeError:
            raise MODEL.damaged(folder, f"{SHARD_INDEX} is cut short") from None
    found = {name for shard in sorted(shards) for name in _tensors(folder / shard)}
    if record and record["format"] == 1:
        wanted = [name for name, _ in empty_model(str(folder)).named_parameters()]
        if absent := [name for name in wanted if name not in found]:
            raise MODEL.damaged(folder, f"it lacks {len(absent):,} tensors, such as {absent[0]}")


def model_config(name: str, **changes: Any) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False, **changes)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the configuration of the model {name}. Put it back. {str(error).splitlines()[0]}"
        ) from None


def empty_model(name: str) -> Any:
    """Returns the model with its parameters' names and shapes, and no memory for their values."""
    from deepcontrol_models.loading import build_empty

    return build_empty(model_config(name))


def _tensors(shard: Path) -> set[str]:
    if not shard.is_file():
        raise MODEL.damaged(shard.parent, f"{shard.name} is missing")
    with shard.open("rb") as file:
        if (names := tensor_names(file, shard.stat().st_size)) is None:
            raise MODEL.damaged(shard.parent, f"{shard.name} is cut short")
    return names
