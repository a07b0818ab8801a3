"""A checkpoint's vision tower and projector, on transformers."""

import io
import math
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

from aviary.errors import SetupError
from aviary.kernels.select import select_kernels
from aviary.modeling.pretrained.loading import explaining
from aviary.modeling.unread import OTHER_MODALITIES
from aviary.modeling.vision.families import Vision
from aviary.modeling.vision.layers import move_to_kernels
from aviary.modeling.vision.pictures import MAX_PIXELS, Picture, PictureProcessor

_FAST_BFLOAT16 = ("amx", "avx512")  # On other CPUs, torch multiplies float32 faster.


class Tower:
    """Encodes images into features that replace their tokens' embeddings.

    On a CPU its layers have kernels of their own, whose threads share the cores with the decoder's.
    """

    def __init__(self, folder: Path, vision: Vision, dtype: str, device: str, threads: int) -> None:
        """Load the tower and its image processor without the language model, and check its tensors."""
        kernels = select_kernels(dtype, threads) if device == "cpu" else None
        with explaining(f"{folder}: its vision tower cannot be loaded"):
            self._processor = PictureProcessor(folder, vision)
            model, report = _load_without_text(folder, "float32" if kernels else dtype)
        wrong = (
            *report["missing_keys"],
            *report["unexpected_keys"],
            *(each[0] for each in report["mismatched_keys"]),
        )
        if name := next(
            (name for name in wrong if OTHER_MODALITIES.search(name) and "audio" not in name), None
        ):
            raise SetupError(
                f"{folder}: the vision tower's {name} is missing, quantized or of another shape."
            )
        self._model, self._device = model.model.requires_grad_(False).to(device), device
        self._arguments = signature(self._model.get_image_features).parameters
        self._layers_run = 0
        self._check: Callable[[], None] = lambda: None
        layers = [each for each in self._model.modules() if isinstance(each, GradientCheckpointingLayer)]
        for layer in layers:
            layer.register_forward_pre_hook(self._before_layer)
        if kernels and kernels.name != "torch":
            activation = getattr(model.config.vision_config, "hidden_act", "")
            moved = [move_to_kernels(layer, activation, kernels) for layer in layers]
            if not any(moved) and kernels.name in _FAST_BFLOAT16:
                for parameter in self._model.parameters():  # Its tables of rotations stay in float32.
                    parameter.data = parameter.data.bfloat16()

    def progress(self) -> int:
        """Return how many layers have run so far, by which the watchdog detects a hang."""
        return self._layers_run

    def profile_largest_image(self) -> None:
        """Encode the largest allowed image, so that memory measured afterwards includes its peak."""
        side = math.isqrt(MAX_PIXELS)
        Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
        self.encode(file.getvalue())

    def _before_layer(self, *_: object) -> None:
        """Count a vision layer as progress, and call `encode`'s `check`, which may raise to cancel."""
        self._layers_run += 1
        self._check()

    @torch.inference_mode()
    def encode(
        self, content: bytes, is_low: bool = False, check: Callable[[], None] = lambda: None
    ) -> NDArray[np.float32]:
        """Run the vision tower on an image file's bytes, and return its [token, depth, hidden] features.

        Depth is the embedding, then any DeepStack layers. `is_low` means `detail: low`. `check` runs before
        each layer, and may raise to cancel.
        """
        self._check = check
        given = (
            (name, torch.as_tensor(np.asarray(value)))
            for name, value in self._processor.process(Picture(content), is_low).items()
            if name in self._arguments
        )
        inputs = {
            name: each.to(self._device, self._model.dtype if each.is_floating_point() else None)
            for name, each in given
        }
        output = self._model.get_image_features(**inputs, return_dict=True)
        layers = (output.pooler_output, *(output.get("deepstack_features") or ()))
        return (
            torch.stack([torch.cat(list(each)).flatten(0, -2) for each in layers], dim=1)
            .float()
            .cpu()
            .numpy()
        )


def _load_without_text(folder: Path, dtype: str) -> Any:
    """Load a multimodal model with no language layers. Return it and transformers' load report."""
    config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    text = config.text_config
    for part in (config, text):
        vars(part).pop("quantization_config", None)
    text.vocab_size, text.pad_token_id, text.hidden_size_per_layer_input, text.num_kv_shared_layers = (
        1,
        None,
        0,
        0,
    )
    text.num_hidden_layers, config.audio_config = 0, None
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It would list every tensor of the language model.
    try:
        return AutoModelForImageTextToText.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            key_mapping={r"^model\.language_model\.visual\.": "model.visual."},  # As some fine-tunes save it.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            local_files_only=True,
        )
    finally:
        logging.set_verbosity(verbosity)
