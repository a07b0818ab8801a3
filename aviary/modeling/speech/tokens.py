"""The special tokens with which Whisper is told its task, and marks times. It needs no torch."""

from collections.abc import Sequence

from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint

_MULTILINGUAL_VOCABULARY = 51865


class WhisperTokens:
    """The ids of Whisper's special tokens.

    Text comes first in the vocabulary, then `end` and the other controls, and then the timestamps.
    """

    def __init__(self, checkpoint: Checkpoint, pieces: Sequence[bytes]) -> None:
        """Look up the special tokens in `pieces`, the bytes of each token in the vocabulary."""

        def find(name: str) -> int:
            """Return the id of the token <|name|>, or raise SetupError."""
            if (piece := f"<|{name}|>".encode()) not in pieces:
                raise SetupError(f"{checkpoint.folder}: the tokenizer lacks Whisper's token <|{name}|>.")
            return pieces.index(piece)

        settings = checkpoint.config | checkpoint.generation_config
        self.end, self.start, self.previous = map(find, ("endoftext", "startoftranscript", "startofprev"))
        self.translate, self.transcribe = find("translate"), find("transcribe")
        no_timestamps = find("notimestamps")
        self.no_speech = no_timestamps - 1  # Its name differs between releases.
        self.first_timestamp = no_timestamps + 1
        self.is_multilingual: bool = settings.get("is_multilingual", len(pieces) >= _MULTILINGUAL_VOCABULARY)
        languages = range(self.start + 1, self.translate) if self.is_multilingual else [find("en")]
        self.languages = {pieces[token].decode().strip("<|>"): token for token in languages}
        # Set in a model that was tuned for one language.
        self.default_language: str | None = settings.get("language")
        self.suppressed = [token for token in settings.get("suppress_tokens") or () if token < self.end]
        self.latest_first_timestamp: int = settings.get("max_initial_timestamp_index") or 50
