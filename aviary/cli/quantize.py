"""`aviary quantize`."""

from pathlib import Path
from typing import TYPE_CHECKING

from aviary.cli.console import say
from aviary.cluster.environment import NO_CLOUD_METADATA, overridden, prepare_process, set_defaults
from aviary.config.loader import load_models
from aviary.engine.request import Tokens
from aviary.errors import SetupError
from aviary.files import read_text
from aviary.machine import format_bytes, usable_cores
from aviary.weights.fetch import fetch

if TYPE_CHECKING:
    from aviary.engine.inputs.tokenizer import ModelTokenizer
    from aviary.kernels.quantize import Grouped

_WINDOW = 512
_MAX_TEXT_BYTES = 4 << 20  # Tokenizing takes hundreds of bytes of memory for each byte of text.


def quantize_model(model: str, text_file: Path, output: Path, tokens: int) -> None:
    """Quantize a model to 4 bits, calibrating on `tokens` tokens of a text, and save it in `output`."""
    prepare_process()
    set_defaults(NO_CLOUD_METADATA)
    text = "\n".join(read_text(text_file, _MAX_TEXT_BYTES).splitlines())
    config, *others = load_models([model])
    if others:
        raise SetupError(f"{model} has {1 + len(others)} models. Name one.")

    import torch
    from rich.console import Console
    from rich.progress import Progress

    from aviary.engine.inputs.tokenizer import ModelTokenizer
    from aviary.modeling.calibration import folder, source
    from aviary.modeling.calibration.calibrate import calibrate
    from aviary.modeling.checkpoint import Checkpoint

    torch.set_num_threads(usable_cores())
    with overridden(config.engine_config.env_vars), folder.creating(output := output.resolve()) as partial:
        checkpoint = Checkpoint(fetch(config.engine_config, weights=False))
        spec = source.check_source(checkpoint, tokens)
        size = min(_WINDOW, spec.max_positions)
        windows = _windows(ModelTokenizer(checkpoint.folder), text_file, text, tokens, size)
        checkpoint = Checkpoint(fetch(config.engine_config, weights=True))
        decoder = source.load_decoder(checkpoint)
        projections, packed = source.find_projections(checkpoint, spec, decoder), {}
        with Progress(console=Console(stderr=True), transient=True) as bars:
            bar = bars.add_task("Quantizing", total=sum(each.weight.numel() for each in projections.values()))

            def keep(name: str, weight: "Grouped") -> None:
                """Pack one quantized weight for saving, and advance the progress bar."""
                packed[name] = folder.pack(weight, decoder.dtype)
                bars.advance(bar, weight.codes.numel())

            calibrate(decoder, projections, torch.tensor(windows), keep)
        with folder.writing(output):
            folder.save(checkpoint, packed, partial)
    say(f"Saved {format_bytes(sum(each.stat().st_size for each in output.iterdir()))} in {output}")


def _windows(tokenizer: "ModelTokenizer", path: Path, text: str, tokens: int, size: int) -> list[Tokens]:
    """Return calibration windows of `size` tokens, spread evenly over the text.

    Each begins as a prompt does, since some models need their BOS.
    """
    found = tokenizer.encode(text, add_special_tokens=False)
    if len(found) < tokens:
        raise SetupError(
            f"{path} has {len(found):,} tokens, of the {tokens:,} needed. "
            "Give a longer text, or lower --tokens."
        )
    opening, count = tokenizer.encode("")[:1], tokens // size
    starts = (len(found) * index // count for index in range(count))
    return [(opening + found[start : start + size])[:size] for start in starts]
