"""A Hugging Face sentence encoder, with the prefixes and pooling that it was trained with."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer
from transformers.utils import cached_file, logging

from deepcontrol_core.kernels import speed_up_inference
from retrieval_service.index.manifest import IndexOptions

MAX_TOKENS = 512
# These families state their prefixes only in their model cards.
KNOWN_PREFIXES = {
    r"e5-(small|base|large)(?!.*instruct)": ("query: ", "passage: "),
    r"bge-(small|base|large)-en": ("Represent this sentence for searching relevant passages: ", ""),
}
UNUSED = "pooler.", "decoder."
POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}


class SentenceEncoder:
    def __init__(self, options: IndexOptions, device: str | None) -> None:
        self.name = options.encoder
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        on_cpu = self.device == "cpu"
        logging.disable_progress_bar()
        # An index names its encoder, and opening an index must neither unpickle nor run its code.
        self.tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        model, loaded = AutoModel.from_pretrained(
            self.name,
            dtype=torch.float32 if on_cpu else torch.float16,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # newer versions fetch them from the Hub unasked
            output_loading_info=True,
        )
        # transformers makes up what a folder lacks: a vocabulary of special tokens, and random weights.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise ValueError("It has no tokenizer files")
        if missing := [key for key in loaded["missing_keys"] if not key.startswith(UNUSED)]:
            raise ValueError(f"Its weights lack {min(missing)}")
        self.model = (model.encoder if hasattr(model, "decoder") else model).to(self.device).eval()
        speed_up_inference(self.model)
        self.dimensions: int = model.config.hidden_size
        self.batch_tokens = 1024 if on_cpu else 65_536  # on a CPU, what stays in its cache
        self.length_step = 4 if on_cpu else 32
        stated = self._file("sentence_bert_config.json").get("max_seq_length") or MAX_TOKENS
        positions = getattr(model.config, "max_position_embeddings", MAX_TOKENS)
        self.max_tokens = min(stated, positions, self.tokenizer.model_max_length, MAX_TOKENS)
        self.head = torch.nn.Sequential()
        pooling = self._read_modules()
        self.head.to(self.device)
        if not options.pooling and pooling not in POOLING_FLAGS.values():
            raise ValueError(f"It pools by {pooling}, which is not supported")
        query, passage = self._prefixes()
        own = {"pooling": pooling, "query_prefix": query, "passage_prefix": passage}
        self.settings = own | options.model_dump(include=set(own), exclude_none=True)

    def _file(self, name: str) -> Any:
        path = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_bytes()) if path else {}

    def _read_modules(self) -> str:
        """Puts the layers that follow the pooling into `head`, and returns the pooling's name."""
        pooling = "mean"
        for module in self._file("modules.json"):
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling":
                config = self._file(f"{folder}/config.json")
                flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
                modes = [POOLING_FLAGS.get(flag, flag) for flag in flags if flag != "include_prompt"]
                pooling = " and ".join(modes) or config.get("pooling_mode", "mean")
            elif kind == "Dense":
                config = self._file(f"{folder}/config.json")
                weights = load_file(cached_file(self.name, f"{folder}/model.safetensors"))
                self.dimensions = config["out_features"]
                linear = torch.nn.Linear(config["in_features"], self.dimensions, config["bias"])
                linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
                self.head.extend([linear, getattr(torch.nn, config["activation_function"].split(".")[-1])()])
            elif kind not in ("Transformer", "Normalize"):
                raise ValueError(f"It has a {kind} module, which is not supported")
        return pooling

    def _prefixes(self) -> tuple[str, str]:
        prompts = self._file("config_sentence_transformers.json").get("prompts") or {}
        own = prompts.get("query", ""), prompts.get("document") or prompts.get("passage", "")
        known = (pair for pattern, pair in KNOWN_PREFIXES.items() if re.search(pattern, self.name.lower()))
        return own if any(own) else next(known, own)

    @torch.inference_mode()
    def encode(self, texts: Sequence[str], *, query: bool = False) -> np.ndarray:
        vectors = np.empty((len(texts), self.dimensions), np.float32)
        if not texts:
            return vectors
        prefix = self.settings["query_prefix" if query else "passage_prefix"]
        tokens = self.tokenizer(
            [prefix + text for text in texts], truncation=True, max_length=self.max_tokens
        )
        ids = tokens["input_ids"]
        # Texts of about one length go together, so that little is spent on padding.
        order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
        for _, similar in groupby(order, key=lambda row: len(ids[row]) // self.length_step):
            rows = list(similar)
            size = max(self.batch_tokens // len(ids[rows[-1]]), 1)
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                vectors[batch] = self._embed([ids[row] for row in batch])
        return vectors

    def _embed(self, ids: list[list[int]]) -> np.ndarray:
        width, pad = max(map(len, ids)), self.tokenizer.pad_token_id or 0
        padded = torch.tensor([row + [pad] * (width - len(row)) for row in ids], device=self.device)
        lengths = torch.tensor([len(row) for row in ids], device=self.device)
        mask = torch.arange(width, device=self.device) < lengths[:, None]
        hidden = self.model(input_ids=padded, attention_mask=mask.long()).last_hidden_state.float()
        hidden = hidden.masked_fill(~mask[..., None], 0)
        if self.model.dtype == torch.float16 and not hidden.isfinite().all():  # some models overflow in it
            self.model.float()
            return self._embed(ids)
        if (pooling := self.settings["pooling"]) == "mean":
            pooled = hidden.sum(dim=1) / lengths[:, None]
        else:
            pooled = hidden[torch.arange(len(ids)), 0 if pooling == "cls" else lengths - 1]
        return torch.nn.functional.normalize(self.head(pooled), dim=-1).cpu().numpy()
