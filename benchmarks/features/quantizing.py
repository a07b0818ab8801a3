"""Times `aviary quantize` beside `llama-quantize`. Both write 4-bit weights, but only Aviary calibrates."""

import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial

from benchmarks.features import models
from benchmarks.features.contenders import AVIARY_COMMAND, LLAMA
from benchmarks.features.contest import AVIARY, Contender, make_rows, take_turns
from benchmarks.features.processes import run_command
from benchmarks.features.run_setup import CORES, Unavailable

_COMMAND = ("command",)
_TOKENS = (2048, 8192)


def _aviary(setup, text_file, tokens, output):
    command = [AVIARY_COMMAND, "quantize", "--model", models.checkpoint(setup, models.SMOL)]
    return [*command, "--text", text_file, "--tokens", tokens, "--output", output]


def _llama(setup, output):
    program = setup.peer_file("llama.cpp/build/bin/llama-quantize")
    return [program, models.gguf(setup, models.SMOL), output, "Q4_K_M", CORES]


def _contender(setup, name, make_command):
    def answer(_):
        with tempfile.TemporaryDirectory(dir=setup.folder) as scratch:
            run_command(setup, f"quantize-{name}", make_command(f"{scratch}/output"))
        return Counter()

    return Contender(name, _COMMAND, answer)


def measure(setup, inputs):
    (text_file := setup.folder / "calibration.txt").write_text(inputs.text)
    with suppress(Unavailable):  # The conversion is not to be timed. If it fails, the rows will say why.
        models.gguf(setup, models.SMOL)
    for tokens in _TOKENS[:1] if setup.is_quick else _TOKENS:
        contenders = [
            _contender(setup, AVIARY, partial(_aviary, setup, text_file, tokens)),
            _contender(setup, LLAMA, partial(_llama, setup)),
        ]
        yield from make_rows(
            "quantize", f"{tokens:,} tokens", take_turns(contenders, lambda: None, setup.seconds)
        )
