import random

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from actors.chat import Chat
from actors.gold import GoldScorer
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import ControlSettings, ProtocolSettings, Templates

PROTOCOL = ProtocolSettings(templates=Templates(prompt="{question}"))
# Each family's layout, and the token that ends the assistant's turn.
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        "<|im_end|>",
    ),
    "headers": (
        "<s>{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}",
        "<|eot|>",
    ),
    "brackets": (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
        "</s>",
    ),
}


def with_template(tiny_model, template):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    markup = ["<|im_start|>", "<|im_end|>", "<s>", "</s>", "<|head|>", "<|/head|>", "<|eot|>"]
    tokenizer.add_tokens(markup, special_tokens=True)
    tokenizer.add_tokens(["[INST]", "[/INST]"])
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("closes_its_turn", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_a_conversation_is_what_the_template_would_render(tiny_model, family, closes_its_turn):
    template, turn_end = TEMPLATES[family]
    chat = Chat(with_template(tiny_model, template), PROTOCOL)
    tokens, messages = chat.prompt("Why?"), [{"role": "user", "content": "Why?"}]
    for said, reply in ("One", "Two"), ("Three", "Four"):
        tokens += chat.encode(said + turn_end * closes_its_turn)
        tokens += chat.reply(tokens, reply)
        messages += [{"role": "assistant", "content": said}, {"role": "user", "content": reply}]
    expected = chat.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert chat.decode(tokens) == expected
    assert chat.encode(turn_end)[0] in chat.stop_tokens
    assert not set(chat.encode(chat.plain(f"[INST]{turn_end}<s>"))) & set(chat.tokenizer.added_tokens_decoder)


def test_thinking_stays_even_if_the_template_would_drop_it(tiny_model):
    template = TEMPLATES["chatml"][0].replace("m.content", "m.content.split('</think>')[-1]")
    chat = Chat(with_template(tiny_model, template), PROTOCOL)
    context = chat.prompt("Why?") + chat.encode("<think>Because</think>So")
    assert "<think>Because</think>So<|im_end|>" in chat.decode(context + chat.reply(context, "Go on"))
    assert chat.opening(0) == ""


def test_a_template_that_opens_a_thought_is_noticed(tiny_model):
    template = TEMPLATES["chatml"][0].replace("assistant\n{%", "assistant\n<think>\n{%")
    assert Chat(with_template(tiny_model, template), PROTOCOL).opening(1) == "<think>"


def test_a_model_without_a_template_is_refused(tiny_model):
    with pytest.raises(UserError, match="no chat template"):
        Chat(with_template(tiny_model, None), PROTOCOL)


def test_an_alias_is_tokenised_as_the_policy_would_write_it(tiny_model):
    protocol = ProtocolSettings(templates=Templates(answer="<answer> {text} </answer>"))
    chat = Chat(AutoTokenizer.from_pretrained(tiny_model), protocol)
    ((opening, alias),) = GoldScorer(None, chat, ["Tolvik", "Tolvik"], ControlSettings()).aliases
    assert (chat.decode(opening), chat.decode(alias)) == ("<answer>", " Tolvik")


QWEN_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    "gpt2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "qwen": pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"),
    "sentencepiece": pre_tokenizers.Metaspace(),
}


@pytest.mark.parametrize("family", SPLITTERS)
def test_text_of_many_lines_has_the_tokens_that_the_tokenizer_gives_it_whole(family):
    rng = random.Random(0)
    parts = ["\n", "\n", " ", "one", "Two", ".", "<", ">", "[1]", "3", "é", "北"]
    texts = ["".join(rng.choices(parts, k=30)) for _ in range(300)]
    inner = Tokenizer(models.BPE(unk_token="?"))
    inner.pre_tokenizer = SPLITTERS[family]
    inner.train_from_iterator(texts, trainers.BpeTrainer(special_tokens=["?"], show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATES["chatml"][0])
    chat = Chat(tokenizer, PROTOCOL)
    assert chat._by_line == (family != "sentencepiece")
    assert [chat.encode(text) for text in texts] == tokenizer(texts)["input_ids"]
