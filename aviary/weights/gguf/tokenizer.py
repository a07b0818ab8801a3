"""Builds the tokenizer that a GGUF file describes."""

import json
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from aviary.errors import SetupError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,)
_TEKKEN = (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,)
_QWEN = (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,)
# The file has only a name for how text is cut into words.
_SPLITS: Mapping[str, tuple[str, ...]] = {
    "gpt-2": (_GPT2,),
    "tekken": _TEKKEN,
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "dbrx"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
}
_ENDS_OF_TURN = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<|endoftext|>")


def describe_tokenizer(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of the tokenizer's files, and of the generation config."""
    own = {name.removeprefix("tokenizer.ggml."): value for name, value in fields.items()}
    if own["model"] not in ("gpt2", "llama"):
        raise SetupError(
            f"its tokenizer is of the kind {own['model']!r}. Use the model's safetensors checkpoint."
        )
    tokens, kinds = own["tokens"], own.get("token_type") or [TokenType.NORMAL] * len(own["tokens"])
    vocab = {text: token for token, text in enumerate(tokens)}
    tokenizer = _byte_level(own, vocab) if own["model"] == "gpt2" else _sentencepiece(own, vocab)
    tokenizer.add_tokens(
        [
            AddedToken(text, special=kind != TokenType.USER_DEFINED, normalized=False)
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        ]
    )
    named = {
        f"{name}_token": tokens[own[f"{name}_token_id"]]
        for name in ("bos", "eos")
        if f"{name}_token_id" in own
    }
    adds_bos = own["model"] == "llama" or own.get("pre") in ("llama3", "llama-v3", "llama-bpe", "tekken")
    if own.get("add_bos_token", adds_bos) and (bos := named.get("bos_token")):
        tokenizer.post_processor = processors.TemplateProcessing(
            [bos, "$A"], special_tokens=[(bos, vocab[bos])]
        )
    ends = [own.get(f"{name}_token_id") for name in ("eos", "eot", "eom")] + [*map(vocab.get, _ENDS_OF_TURN)]
    settings = {
        "tokenizer_class": "TokenizersBackend",
        "chat_template": fields.get("tokenizer.chat_template"),
        **named,
    }
    return {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": settings,
        "generation_config.json": {"eos_token_id": sorted({token for token in ends if token is not None})},
    }


def _byte_level(own: Mapping[str, Any], vocab: dict[str, int]) -> Tokenizer:
    if not (splits := _SPLITS.get(own.get("pre", "gpt-2"))):
        raise SetupError(
            f"its pre-tokenizer, {own['pre']!r}, is not known. Use the model's safetensors checkpoint."
        )
    merges = [tuple(merge.split(" ")) for merge in own["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=splits in (_LLAMA3, _TEKKEN)))
    if splits == _QWEN:
        tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(split), "isolated") for split in splits]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(own: Mapping[str, Any], vocab: dict[str, int]) -> Tokenizer:
    """Any two pieces that make a third are merged, in the order of that one's score."""
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(vocab, key=lambda text: -own["scores"][vocab[text]])
        for cut in range(1, len(text))
        if text[:cut] in vocab and text[cut:] in vocab
    ]
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    has_prefix = own.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * has_prefix + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * has_prefix)
    return tokenizer
