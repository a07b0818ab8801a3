"""A long text is tokenized in windows, to the same tokens as at once."""

import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from aviary.engine.inputs import windows
from aviary.engine.inputs.tokenizer import ModelTokenizer
from tests.support.checkpoints import MINILM, download
from tests.support.paths import ROOT

_CHANCE = random.Random(0)
_PIECES = [
    "owl",
    " ",
    "  ",
    "\n",
    "é",
    "鷺",
    "🦉",
    "123",
    "7",
    "<s>",
    "<|im_start|>",
    "e\u0301",
    "'s",
    "=" * 40,
]
TEXTS = {
    "prose": (ROOT / "LICENSE").read_text() * 5,
    "code": Path(random.__file__).read_text(),
    "mixed": "".join(_CHANCE.choices(_PIECES, k=9000)),
    "digits": "".join(_CHANCE.choices("0123456789", k=20_000)),
    "one letter": "a" * 20_001,
    "spaces": f"owl{' ' * 20_000}wren",
    "emoji": "🦉" * 9000,
}


@pytest.fixture(scope="module", params=["smol", "heron", "minilm"])
def folder(request):
    return download(MINILM) if request.param == "minilm" else request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", TEXTS)
def test_windows_give_the_tokens_of_the_whole(folder, name, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 2000)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    parts = list(windows.encode_in_windows(tokenizer, TEXTS[name]))
    assert [token for part in parts for token in part] == tokenizer.encode(
        TEXTS[name], add_special_tokens=False
    ).ids
    assert len(parts) > 5 or name not in ("prose", "code", "mixed")


def test_a_long_text_has_its_special_tokens_and_its_end_can_be_found(folder):
    text, own = TEXTS["prose"] * 3, ModelTokenizer(folder)
    whole = tuple(own._backend.encode(text).ids)
    assert own.encode(text) == whole and 100 < len(own.encode(text, max_tokens=100)) < len(whole)
    encoding = own._backend.encode(text)
    assert own.locate(text) == tuple(
        (token, *span) for token, span in zip(whole, encoding.offsets, strict=True)
    )
    assert own.encode(ending := own.find_ending(text, 300))[-300:] == whole[-300:] and len(ending) < 5000
