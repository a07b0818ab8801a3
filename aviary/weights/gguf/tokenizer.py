"""Builds the tokenizer that a GGUF file describes, with transformers' converter.

That converter splits text as GPT-2 does if it does not know better, and drops control tokens with characters
outside the byte alphabet, such as DeepSeek's. This module corrects both.
"""

import json
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf import gguf_tokenizer_mapping as converter

from aviary.errors import SetupError
from aviary.weights.splits import SPLITS_BY_NAME

_GPT2_NAMES = ("gpt-2", "default", "olmo", "mpt", "granite-docling")
_LLAMA3_NAMES = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "lfm2", "tekken")
_KEEP_WHOLE_WORDS = (*_LLAMA3_NAMES, "glm4", "glm5", "gpt-4o", "llama4", "kimi-k2")
_COMPOSE = ("qwen2", "qwen35", "deepseek-r1-qwen", "minimax-m2")
_ENDS_OF_TURN = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<|return|>", "<|call|>"),
)
_ADDED_KINDS = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


def describe_tokenizer(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Build tokenizer.json, tokenizer_config.json and generation_config.json from GGUF metadata.

    Return their contents by file name.
    """
    own = {name.removeprefix("tokenizer.ggml."): value for name, value in fields.items()}
    tokens, tokenizer = own["tokens"], _convert(own)
    ids = {name: own[f"{name}_token_id"] for name in ("bos", "eos") if f"{name}_token_id" in own}
    adds = {"bos": own["model"] != "gpt2" or own.get("pre") in _LLAMA3_NAMES, "eos": False}
    before, after = ([name] * (name in ids and own.get(f"add_{name}_token", adds[name])) for name in adds)
    tokenizer.post_processor = processors.TemplateProcessing(
        [*before, "$A", *after],
        special_tokens=[
            {"id": name, "ids": [token], "tokens": [tokens[token]]} for name, token in ids.items()
        ],
    )
    settings = {f"{name}_token": tokens[token] for name, token in ids.items()}
    settings |= {"tokenizer_class": "TokenizersBackend", "chat_template": _read_templates(fields)}
    return {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": settings,
        "generation_config.json": {"eos_token_id": _find_end_tokens(own, tokenizer)},
    }


def _convert(own: Mapping[str, Any]) -> Tokenizer:
    """Build a tokenizer from the file's `tokenizer.ggml.*` fields. Refuse kinds that are not known."""
    kind, split = own["model"], own.get("pre", "default")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise SetupError(f"its tokenizer is of the kind {kind!r}. Use the model's safetensors checkpoint.")
    if kind == "gpt2" and split not in (*_GPT2_NAMES, *SPLITS_BY_NAME, *converter.GGUF_PRE_TOKENIZER_SPLITS):
        raise SetupError(
            f"its pre-tokenizer, {split!r}, is not known. Use the model's safetensors checkpoint."
        )
    if own.get("remove_extra_whitespaces"):
        raise SetupError("its setting tokenizer.ggml.remove_extra_whitespaces cannot be honoured.")
    given = {key: own[key] for key in ("tokens", "scores", "merges") if key in own}
    given |= {"tokenizer_type": kind, "pre_tokenizer_type": split}
    # The converter's phi3 builder puts a space before a text as llama.cpp does, and its gemma one does not.
    like = "phi3" if own.get("add_space_prefix", True) else "gemma"
    tokenizer: Tokenizer = _with_own_tokens(converter.convert_gguf_tokenizer(like, given)[0], own)
    if kind == "gpt2" and split in SPLITS_BY_NAME:
        steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in SPLITS_BY_NAME[split]]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    if kind == "gpt2" and split in _COMPOSE:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _with_own_tokens(tokenizer: Tokenizer, own: Mapping[str, Any]) -> Tokenizer:
    """Return a copy of the tokenizer with exactly the GGUF file's added tokens, spellings and ids."""
    state, tokens = json.loads(tokenizer.to_str()), own["tokens"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    state["added_tokens"] = [
        {"id": token, "content": tokens[token], "special": kind != TokenType.USER_DEFINED, **flags}
        for token, kind in enumerate(own.get("token_type", ()))
        if kind in _ADDED_KINDS and tokens[token].strip(" ")
    ]
    model = state["model"]
    if own["model"] == "gpt2":
        model["vocab"] = {text: token for token, text in enumerate(tokens)}
        model["ignore_merges"] = own.get("pre") in _KEEP_WHOLE_WORDS
    if model["unk_token"] not in model["vocab"]:
        model["unk_token"] = None
    converted: Tokenizer = Tokenizer.from_str(json.dumps(state))
    return converted


def _find_end_tokens(own: Mapping[str, Any], tokenizer: Tokenizer) -> list[int]:
    """Return the ids of all tokens that end generation: declared ones, and known ends of turns."""
    added = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
    # In gpt-oss, <|end|> closes a message that another follows.
    names = _ENDS_OF_TURN if "<|return|>" in added else (*_ENDS_OF_TURN, "<|end|>")
    ends = [own.get(f"{name}_token_id") for name in ("eos", "eot", "eom")] + [*map(added.get, names)]
    return sorted({token for token in ends if token is not None})


def _read_templates(fields: Mapping[str, Any]) -> object:
    """Return the chat template, a list of named ones, or None, as tokenizer_config.json holds them."""
    default = fields.get("tokenizer.chat_template")
    named = {
        name: fields[f"tokenizer.chat_template.{name}"] for name in fields.get("tokenizer.chat_templates", ())
    }
    if not named or not default:
        return default
    return [{"name": name, "template": text} for name, text in ({"default": default} | named).items()]
