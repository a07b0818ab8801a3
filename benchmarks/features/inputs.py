"""Prompts, passages, photos and recordings. Each is new, so that no cache answers."""

import random
from itertools import count
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from aviary.engine.inputs.audio import SAMPLE_RATE
from tests.support.checkpoints import SMOL, download
from tests.support.sounds import decode, encode, speak

_WORDS_A_SECOND = 3  # More than the synthesizer says.


def _prose():
    """Return the paragraphs of Python's own manual that have no code in them, with a repeated one once."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    plain = (each for each in paragraphs if each.endswith(".") and not set(each) & set("_*=[{<|\\"))
    return " ".join(" ".join(dict.fromkeys(plain)).replace('"', "").split())


class Inputs:
    """A seeded source of inputs. Recordings are written to `folder`."""

    def __init__(self, folder, recording=None):
        self.text = _prose()
        self._words, self._folder, self._recording = self.text.split(), folder, recording
        self._chance, self._serials = random.Random(0), count(1000)
        self._tokenizer = Tokenizer.from_file(str(download(SMOL) / "tokenizer.json"))

    def passage(self, words):
        start = self._chance.randrange(len(self._words) - words)
        return " ".join(self._words[start : start + words])

    def passages(self, number):
        """Return passages of 8 to 160 words. Each call has the same lengths."""
        lengths = random.Random(0).choices(range(8, 161), k=number)
        return list(map(self.passage, lengths))

    def prompt(self, tokens):
        """Return prose of so many of SmolLM2's tokens, which begins with a number of its own."""
        ids = self._tokenizer.encode(f"{next(self._serials)}. {self.passage(tokens)}").ids
        return self._tokenizer.decode(ids[:tokens])

    def names(self, number):
        """Return so many different words."""
        return self._chance.sample(sorted({word for word in self._words if word.isalpha()}), number)

    def photo(self):
        noise = np.random.default_rng(next(self._serials)).integers(0, 256, (48, 64, 3), dtype=np.uint8)
        return Image.fromarray(noise).resize((1024, 768), Image.Resampling.BICUBIC)

    def recording(self, seconds, name=0):
        """Write speech to a WAV file, and return its path. It replaces the last one of this `name`."""
        if self._recording:
            samples = decode(self._recording.read_bytes())
            samples = np.roll(samples, self._chance.randrange(len(samples)))
        else:
            samples = decode(speak(self.passage(_WORDS_A_SECOND * seconds)))
        path = self._folder / f"speech-{name}.wav"
        path.write_bytes(encode(np.resize(samples, seconds * SAMPLE_RATE)))
        return str(path)
