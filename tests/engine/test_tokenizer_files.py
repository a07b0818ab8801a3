"""Tokenizers and templates in the other files that checkpoints bring."""

import base64
import json
import shutil

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.request import Conversation
from tests.support.engines import footprint_of, model_file
from tests.support.families import edit_config
from tests.support.local import ThreadBackend, serving
from tests.support.wire import Api, saying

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


PIECES = [
    base64.b64encode(each).decode() for each in (*(bytes([byte]) for byte in range(256)), b"he", b"The")
]
LATER_SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
CALLING = (
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
        ],
    },
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "R"},
)
_ASKED = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST][TOOL_CALLS]"
_AS_JSON = '[{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]</s>[TOOL_RESULTS]'
# As mistral-common 1.13 writes them.
TEKKEN_PROMPTS = {
    "v3": f'<s>[INST]S\n\nU[/INST][TOOL_CALLS]{_AS_JSON}{{"content": "R", "call_id": "abcdefghi"}}',
    "v7": f"{_ASKED}{_AS_JSON}abcdefghi[TOOL_CONTENT]R",
    "v11": f'{_ASKED}f[CALL_ID]abcdefghi[ARGS]{{"a": 1}}</s>[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]R',
    "v13": f'{_ASKED}f[ARGS]{{"a": 1}}</s>[TOOL_RESULTS]R',
}


def assert_chats_and_calls(folder):
    assert footprint_of(folder).task == "chat"
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "feed", "parameters": nothing, "strict": True}}]
    with serving(ThreadBackend(model_file(folder))) as url:
        assert Api(url, "tiny").message("Hi", seed=1, **saying("Hoot."))["content"] == "Hoot."
        message = Api(url, "tiny").message(
            "Hi", tools=tools, tool_choice="required", parallel_tool_calls=False, seed=1
        )
    assert message["tool_calls"][0]["function"]["name"] == "feed"


@pytest.mark.parametrize("version", TEKKEN_PROMPTS)
def test_tekken_alone_has_a_bos_and_the_template_of_its_version(bare, version):
    config = {"pattern": r" ?\w+|[\s\S]", "default_vocab_size": 278, "default_num_special_tokens": 20}
    tekken = {"config": config | {"version": version}, "vocab": [{"token_bytes": each} for each in PIECES]}
    if version != "v3":
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": text} for rank, text in enumerate(LATER_SPECIALS)
        ]
    (edit_config(bare, model_type="mistral") / "tekken.json").write_text(json.dumps(tekken))
    for name in ("chat_template.jinja", "generation_config.json"):
        (bare / name).unlink()
    assert footprint_of(bare).path == "native: mistral"
    tokenizer = ModelTokenizer(bare)
    assert tokenizer.encode("The he[INST]") == (1, 277, 52, 276, 3)
    written = tokenizer.chat._apply(list(CALLING))
    assert written == TEKKEN_PROMPTS[version] + "[/TOOL_RESULTS]"
    assert_chats_and_calls(bare)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("file", ["tokenizer.json", "tiktoken.model"])
def test_kimi_s_tokenizer_needs_none_of_its_code(tiny, bare, file, trusted):
    added = {"300": "[BOS]", "301": "[EOS]", "305": "<|turn|>", "306": "<|eot|>"}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["own.TikTokenTokenizer", None]},
    }
    if file == "tiktoken.model":
        (bare / file).write_text("".join(f"{piece} {rank}\n" for rank, piece in enumerate(PIECES)))
        settings["added_tokens_decoder"] = {
            key: {"content": text, "special": True} for key, text in added.items()
        }
        settings |= {"bos_token": "[BOS]", "eos_token": "[EOS]"}
        (bare / "generation_config.json").unlink()
        edit_config(bare, eos_token_id=306)
    else:
        shutil.copy(tiny / file, bare)
    (bare / "tokenizer_config.json").write_text(json.dumps(settings))
    (bare / "own.py").write_text("raise SystemExit")
    tokenizer = ModelTokenizer(bare, trust_remote_code=trusted)
    wanted = (
        (257, 32, 256, 305) if file == "tiktoken.model" else ModelTokenizer(tiny).encode("The he<|turn|>")
    )
    assert tokenizer.encode("The he<|turn|>") == wanted
    assert_chats_and_calls(bare)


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
