"""Real sentence encoders."""

import json
from asyncio import run

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, BertConfig, BertModel, T5Config, T5EncoderModel

from deepcontrol_core.errors import UserError
from retrieval_service.client import open_local
from retrieval_service.index.manifest import DEFAULT_ENCODER, IndexOptions
from retrieval_service.rankers.encoders import load_encoder
from retrieval_service.tree import Paragraph, Section

TEXTS = ["A cat.", "Bees gather nectar from flowers.", "A dog ran.", "long " * 600]


@pytest.fixture(scope="module")
def save():
    """Saves a model, by default a new tiny BERT, with a tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_ENCODER)
    shape = BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)

    def save_(folder, model=None):
        tokenizer.save_pretrained(folder)
        (model or BertModel(shape)).save_pretrained(folder)
        return IndexOptions(encoder=str(folder))

    return save_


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
def test_a_models_own_pooling_projection_and_prompts_are_used(save, tmp_path, config, position):
    save(tmp_path)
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


def test_t5s_encoder_works_without_its_decoder(save, tmp_path):
    model = T5EncoderModel(T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)).eval()
    encoder = load_encoder(save(tmp_path, model))
    vectors, encoder.model = encoder.encode(TEXTS), model
    np.testing.assert_allclose(vectors, encoder.encode(TEXTS), atol=1e-5)


def test_a_model_that_overflows_in_half_precision_goes_on_in_full(save, tmp_path):
    encoder = load_encoder(save(tmp_path))
    with torch.no_grad():
        encoder.model.encoder.layer[0].output.LayerNorm.weight.fill_(60_000)
    expected = encoder.encode(TEXTS[:3])
    encoder.model.half()  # as on a GPU
    np.testing.assert_allclose(encoder.encode(TEXTS[:3]), expected, atol=1e-2)


def rename_weights(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {f"mine.{name}": value.clone() for name, value in weights.items()}, folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: [file.unlink() for file in folder.iterdir()], "Cannot load the encoder"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "no tokenizer files"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "header"),
        (lambda folder: folder.rename(f"{folder}-moved"), "folder .* is missing"),
        (rename_weights, "weights lack embeddings"),
    ],
)
def test_an_encoder_that_is_not_whole_is_refused(save, tmp_path, damage, message):
    options = save(tmp_path)
    damage(tmp_path)
    with pytest.raises(UserError, match=message):
        load_encoder(options)


def test_an_encoder_that_changed_under_its_index_is_refused(save, rows, write_corpus, make_index, tmp_path):
    index = make_index(write_corpus(rows[:3]), "dense", encoder=save(tmp_path).encoder)
    assert run(open_local(index).search("key1", 1))
    save(tmp_path)
    with pytest.raises(UserError, match="has changed since"):
        open_local(index)
