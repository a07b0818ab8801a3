"""Any encoder that transformers loads, on padded batches."""

from collections.abc import Sequence
from inspect import signature
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForSequenceClassification

from aviary.modeling.encoders.packing import HEADS, Text
from aviary.modeling.pretrained.loading import count_progress, load_pretrained


class PretrainedEncoder:
    """An encoder that runs on transformers. A classifier returns one row for each text: its score."""

    def __init__(
        self, folder: Path, dtype: str, device: str, *, classifies: bool, has_own_code: bool
    ) -> None:
        """Load the model, with its classification head if it `classifies`.

        `has_own_code` runs the Python code that the checkpoint brings.
        """
        auto, unused = (AutoModelForSequenceClassification, ()) if classifies else (AutoModel, HEADS)
        self._model = load_pretrained(auto, folder, dtype, trust_remote_code=has_own_code, unused=unused).to(
            device
        )
        self.weight_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        self.progress, self._classifies = count_progress(self._model), classifies
        self._takes_kinds = "token_type_ids" in signature(self._model.forward).parameters

    @torch.inference_mode()
    def encode(self, texts: Sequence[Text]) -> list[torch.Tensor]:
        """Return each text's hidden states, or a classifier's score, in float32 on the CPU."""
        device, padding = self._model.device, getattr(self._model.config, "pad_token_id", None)
        # Without a padding token, the model cannot find where texts end.
        if padding is None and self._classifies and len(texts) > 1:
            return [self.encode([text])[0] for text in texts]
        rows = [torch.tensor(text.tokens, device=device) for text in texts]
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        inputs = {
            "input_ids": pad_sequence(rows, batch_first=True, padding_value=padding or 0),
            "attention_mask": mask,
        }
        if self._takes_kinds and any(text.first for text in texts):
            inputs["token_type_ids"] = mask * (
                mask.cumsum(1) > torch.tensor([[text.first] for text in texts], device=device)
            )
        states = self._model(**inputs)[0].float().cpu()
        return [
            own[None] if self._classifies else own[: len(row)] for own, row in zip(states, rows, strict=True)
        ]
