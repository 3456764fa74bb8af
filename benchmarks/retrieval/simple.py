"""The baseline `simple`: FastAPI, one request at a time, padded encoding, a flat FAISS index in memory."""

import json
import sys
from pathlib import Path
from typing import Any

import faiss
import torch
import uvicorn
from fastapi import FastAPI
from transformers import AutoModel, AutoTokenizer

from retrieval_service.index.manifest import DEFAULT_ENCODER
from retrieval_service.server.http_api import Retrieve


def create_api(corpus: Path, vectors: Path) -> FastAPI:
    rows = [json.loads(line) for line in corpus.read_text().splitlines()]
    index = faiss.read_index(str(vectors))
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_ENCODER)
    model = AutoModel.from_pretrained(DEFAULT_ENCODER).eval()
    api = FastAPI()

    @api.post("/retrieve")
    async def retrieve(body: Retrieve) -> dict[str, Any]:
        texts = [f"query: {query}" for query in body.queries or ()]
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        with torch.inference_mode():
            pooled = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(dim=1)
            scores, found = index.search(torch.nn.functional.normalize(pooled).numpy(), body.topk or 3)
        rankings = (zip(*each, strict=True) for each in zip(found.tolist(), scores.tolist(), strict=True))
        return {"result": [[{"document": rows[row], "score": s} for row, s in each] for each in rankings]}

    return api


if __name__ == "__main__":
    corpus, vectors, socket = sys.argv[1:]
    api = create_api(Path(corpus), Path(vectors))
    uvicorn.run(api, fd=int(socket), log_level="error", timeout_keep_alive=600)
