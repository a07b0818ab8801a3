"""Loads a checkpoint's tokenizer as a `tokenizers` backend, from whichever files it brings."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from aviary.modeling.checkpoint import Checkpoint
from aviary.weights.splits import KIMI

# The special tokens of the first tekken.json files, which do not list them.
_EARLY_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def load_tokenizer(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Any:
    """Return a checkpoint's transformers tokenizer, with a `tokenizers` backend."""
    folder, settings, kind = checkpoint.folder, checkpoint.tokenizer_config, checkpoint.config["model_type"]
    is_kimi = settings.get("tokenizer_class") == "TikTokenTokenizer"  # Its own code has no such backend.
    if (folder / "tokenizer.json").is_file():
        if checkpoint.is_gguf or is_kimi:
            return TokenizersBackend.from_pretrained(folder)  # A family's class would rebuild it.
    elif (folder / "tekken.json").is_file():
        return _from_tekken(checkpoint.settings("tekken.json"))
    elif is_kimi:
        return _from_tiktoken(checkpoint)
    options: dict[str, bool] = {"mistral_format": False}  # mistral-common's has no such backend either.
    if kind.startswith(("mistral", "ministral")):
        options["fix_mistral_regex"] = True  # Some were published with another model's way to split words.
    # Otherwise the model's own code would be imported too, and with it torch.
    options["trust_remote_code"] = trust_remote_code and "auto_map" in settings
    return AutoTokenizer.from_pretrained(folder, local_files_only=True, **options)


def _from_tekken(tekken: Mapping[str, Any]) -> TokenizersBackend:
    """Build a tokenizer from the contents of Mistral's tekken.json."""
    config = tekken["config"]
    listed = {entry["rank"]: entry["token_str"] for entry in tekken.get("special_tokens") or ()}
    named, count = listed or dict(enumerate(_EARLY_TEKKEN_SPECIALS)), config["default_num_special_tokens"]
    added = {
        token: AddedToken(named.get(token, f"<SPECIAL_{token}>"), special=True) for token in range(count)
    }
    pieces = [entry["token_bytes"] for entry in tekken["vocab"][: config["default_vocab_size"] - count]]
    tokenizer = _from_ranks(pieces, count, added, config["pattern"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return TokenizersBackend(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def _from_tiktoken(checkpoint: Checkpoint) -> TokenizersBackend:
    """Build Kimi's tokenizer from its tiktoken.model and its added tokens."""
    settings = checkpoint.tokenizer_config
    lines = (line.split() for line in (checkpoint.folder / "tiktoken.model").read_text().splitlines() if line)
    pieces = [piece for piece, _ in sorted(lines, key=lambda line: int(line[1]))]
    listed = {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
    added = {}
    for token in range(len(pieces), max(listed, default=0) + 1):
        entry = listed.get(token, {"content": f"<|reserved_token_{token}|>", "special": True})
        added[token] = AddedToken(entry["content"], special=entry.get("special", False), normalized=False)
    ends = {
        name: settings[name] for name in ("bos_token", "eos_token") if isinstance(settings.get(name), str)
    }
    return TokenizersBackend(tokenizer_object=_from_ranks(pieces, 0, added, KIMI), **ends)


def _from_ranks(
    pieces: Sequence[str], first: int, added: Mapping[int, AddedToken], pattern: str
) -> Tokenizer:
    """Build a BPE tokenizer from tiktoken's pieces, which are in base64 and in rank order.

    Their ids start at `first`, and `pattern` splits words. Two pieces that make a third merge, by its rank.
    """
    spelling = bytes_to_unicode()
    spelled = (base64.b64decode(piece).decode("latin-1").translate(spelling) for piece in pieces)
    vocab = {text: token for token, text in enumerate(spelled, first)}
    merges = [
        (text[:cut], text[cut:])
        for text in vocab
        for cut in range(1, len(text))
        if text[:cut] in vocab and text[cut:] in vocab
    ]
    vocab |= {entry.content: token for token, entry in added.items()}
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(added.values()))
    return tokenizer
