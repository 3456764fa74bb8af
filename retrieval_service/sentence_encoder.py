"""A Hugging Face sentence encoder, with the prefixes and pooling that it was trained with."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer
from transformers.utils import cached_file, logging

from deepcontrol_core.errors import UserError
from retrieval_service.manifest import IndexOptions

MAX_TOKENS = 512
# These families state their prefixes only in their model cards.
KNOWN_PREFIXES = {
    r"e5-(small|base|large)(?!.*instruct)": ("query: ", "passage: "),
    r"bge-(small|base|large)-en": ("Represent this sentence for searching relevant passages: ", ""),
    r"nomic-embed-text": ("search_query: ", "search_document: "),
}
POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}


class SentenceEncoder:
    def __init__(self, options: IndexOptions, device: str | None) -> None:
        self.name = options.encoder
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        on_cpu = self.device == "cpu"
        logging.disable_progress_bar()
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(self.name)
            model = AutoModel.from_pretrained(self.name, dtype=torch.float32 if on_cpu else torch.float16)
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot load the encoder {self.name!r}: {str(error).splitlines()[0]} "
                "Name a Hugging Face model or a model's folder."
            ) from error
        self.model = model.to(self.device).eval()
        self.dimensions: int = model.config.hidden_size
        self.batch_tokens = 1024 if on_cpu else 65_536  # on a CPU, what stays in its cache
        self.length_step = 4 if on_cpu else 32
        stated = self._file("sentence_bert_config.json").get("max_seq_length") or MAX_TOKENS
        positions = getattr(model.config, "max_position_embeddings", MAX_TOKENS)
        self.max_tokens = min(stated, positions, self.tokenizer.model_max_length, MAX_TOKENS)
        self.pooling = self._pooling(options.pooling)
        query, passage = self._prefixes()
        self.query_prefix = query if options.query_prefix is None else options.query_prefix
        self.passage_prefix = passage if options.passage_prefix is None else options.passage_prefix

    def _file(self, name: str) -> Any:
        path = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_bytes()) if path else {}

    def _pooling(self, chosen: str | None) -> str:
        modes = ["mean"]
        for module in self._file("modules.json"):
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                config = self._file(f"{module['path']}/config.json")
                flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
                modes = [POOLING_FLAGS.get(flag, flag) for flag in flags if flag != "include_prompt"]
                modes = modes or [config.get("pooling_mode", "mean")]
            elif kind not in ("Transformer", "Normalize"):
                raise UserError(f"{self.name} has a {kind} module, which is not supported. Choose another.")
        if not chosen and (len(modes) > 1 or modes[0] not in POOLING_FLAGS.values()):
            raise UserError(f"{self.name} pools by {modes}, which is not supported. Choose another encoder.")
        return chosen or modes[0]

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
        prefix = self.query_prefix if query else self.passage_prefix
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
        if self.pooling == "mean":
            pooled = hidden.masked_fill(~mask[..., None], 0).sum(dim=1)
        else:
            pooled = hidden[torch.arange(len(ids)), 0 if self.pooling == "cls" else lengths - 1]
        return torch.nn.functional.normalize(pooled, dim=-1).cpu().numpy()
