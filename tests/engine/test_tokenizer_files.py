"""Tokenizers and templates in the other files that checkpoints bring."""

import base64
import json
import shutil

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.request import Conversation
from tests.support.engines import footprint_of
from tests.support.families import edit_config

TEXT = "The heron stood in the shallow water"


@pytest.fixture
def bare(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))


def test_a_sentencepiece_model_alone(bare):
    sentences = iter([TEXT, "and waited for the fish"] * 9)
    options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    with (bare / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **options)
    (bare / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    wanted = sentencepiece.SentencePieceProcessor(str(bare / "tokenizer.model")).encode(TEXT)
    assert footprint_of(bare).task == "chat"
    assert list(ModelTokenizer(bare).encode(TEXT, add_special_tokens=False)) == wanted


def test_tekken_alone(bare):
    pieces = [bytes([byte]) for byte in range(256)] + [b"he", b"The"]
    tekken = {
        "config": {
            "pattern": r" ?\w+|.",
            "default_vocab_size": 261,
            "default_num_special_tokens": 3,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    (edit_config(bare, model_type="mistral") / "tekken.json").write_text(json.dumps(tekken))
    assert footprint_of(bare).path == "native: mistral"
    assert ModelTokenizer(bare).encode("The he", add_special_tokens=False) == (260, 35, 259)


def test_mistral_s_way_of_splitting_words_is_put_right(bare):
    vocab = {text: token for token, text in enumerate(["'", "T", "h", "e", "'T", "he", "The"])}
    tokenizer = Tokenizer(
        models.BPE(vocab | {f"<{n}>": n for n in range(7, 100_100)}, [("'", "T"), ("h", "e"), ("T", "he")])
    )
    wrong = pre_tokenizers.Split(Regex(r"(?i:'t)|\w+|."), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [wrong, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(
        str(edit_config(bare, model_type="mistral", transformers_version="4.50.0") / "tokenizer.json")
    )
    backend = ModelTokenizer(bare)._backend
    assert [word for word, _ in backend.pre_tokenizer.pre_tokenize_str("'The")] == ["'The"]


def test_a_processor_s_chat_template(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}"}))
    assert footprint_of(folder).task == "chat"
    chat = Conversation(messages=({"role": "user", "content": "Hi"},))
    assert ModelTokenizer(folder).chat.render(chat).text == "Q: Hi"


def test_a_deepseek_distill_s_byte_level_tokenizer_is_not_taken_for_llama_s(tiny, tmp_path):
    """Its tokenizer_config.json names LlamaTokenizerFast."""
    path = shutil.copytree(tiny, tmp_path / "model") / "tokenizer_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast", "legacy": True})
    )
    tokenizer = ModelTokenizer(path.parent)
    assert tokenizer.encode(TEXT) == ModelTokenizer(tiny).encode(TEXT)
    assert tokenizer.vocabulary.decode(tokenizer.encode(TEXT)) == TEXT
