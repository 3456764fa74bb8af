"""Real sentence encoders."""

import json
from asyncio import run

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, BertConfig, BertModel

from deepcontrol_core.errors import UserError
from retrieval_service.encoders import load_encoder
from retrieval_service.manifest import DEFAULT_ENCODER, IndexOptions
from retrieval_service.tree import Paragraph, Section

TEXTS = ["A cat.", "Bees gather nectar from flowers.", "A dog ran.", "long " * 600]


def one_by_one(encoder, prefix, pool):
    tokens = (encoder.tokenizer(prefix + text, truncation=True, return_tensors="pt") for text in TEXTS)
    with torch.no_grad():
        vectors = np.stack([pool(encoder.model(**each).last_hidden_state[0]) for each in tokens])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_e5_has_its_prefixes_and_finds_by_meaning(open_trees):
    texts = {
        "Apiary": "Bees gather nectar.",
        "Garage": "Mechanics repair engines.",
        "Bank": "Loans cost interest.",
    }
    index = open_trees(
        [Section(title, [Paragraph(title, text)]) for title, text in texts.items()],
        "dense",
        encoder=DEFAULT_ENCODER,
    )
    assert run(index.search("who fixes my car?", 1))[0].title == "Garage"
    assert 0.1 < run(index.background_distance()) < 0.35
    encoder = index.index.dense.encoder
    assert index.index.options.passage_prefix == "passage: "
    expected = one_by_one(encoder, "query: ", lambda hidden: hidden.mean(0))
    np.testing.assert_allclose(encoder.encode(TEXTS, query=True), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "position"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, 0),
        ({"pooling_mode": "lasttoken"}, -1),
    ],
)
def test_a_models_own_pooling_projection_and_prompts_are_used(tmp_path, config, position):
    AutoTokenizer.from_pretrained(DEFAULT_ENCODER).save_pretrained(tmp_path)
    shape = BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    BertModel(shape).save_pretrained(tmp_path)
    (tmp_path / "pool").mkdir()
    (tmp_path / "dense").mkdir()
    save_file({"linear.weight": (weight := torch.randn(8, 16) / 4)}, tmp_path / "dense/model.safetensors")
    for name, content in {
        "modules.json": [
            {"type": "sentence_transformers.models.Pooling", "path": "pool"},
            {"type": "sentence_transformers.models.Dense", "path": "dense"},
        ],
        "dense/config.json": {
            "in_features": 16,
            "out_features": 8,
            "bias": False,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
        "pool/config.json": config,
        "config_sentence_transformers.json": {"prompts": {"query": "ask: ", "document": "tell: "}},
    }.items():
        (tmp_path / name).write_text(json.dumps(content))
    encoder = load_encoder(IndexOptions(encoder=str(tmp_path), query_prefix="mine: "))
    for query, prefix in [(True, "mine: "), (False, "tell: ")]:
        expected = one_by_one(encoder, prefix, lambda hidden: (weight @ hidden[position]).tanh())
        np.testing.assert_allclose(encoder.encode(TEXTS, query=query), expected, atol=1e-5)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(UserError, match="Cannot load the encoder"):
        load_encoder(IndexOptions(encoder=str(tmp_path)))
