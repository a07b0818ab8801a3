"""A checkpoint's tokenizer and chat template."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, normalizers

from aviary.config.schema import GenerationConfig
from aviary.engine.inputs.chat import ChatRenderer
from aviary.engine.inputs.segments import SEGMENT_CHARACTERS, SegmentCache
from aviary.engine.inputs.tokenizer_files import load_tokenizer
from aviary.engine.inputs.windows import WINDOW_CHARACTERS, encode_in_windows, locate_in_windows
from aviary.engine.request import Conversation, Spans, Tokens
from aviary.engine.vocabulary import read_vocabulary
from aviary.errors import InvalidRequest, SetupError
from aviary.modeling.checkpoint import Checkpoint

MAX_TOKENIZED_CHARACTERS = 4_000_000


class Beginning(NamedTuple):
    """The first tokens of a text."""

    tokens: Tokens
    is_cut: bool  # Some of the text is left out.


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts before, between and after its texts."""

    before: Tokens
    between: Tokens
    after: Tokens
    with_first: int | None  # How many of them have the first text's token type, if the model has types.

    @property
    def size(self) -> int:
        """The number of special tokens, such as [CLS] and [SEP], that the tokenizer adds to its input."""
        return len(self.before) + len(self.between) + len(self.after)


class ModelTokenizer:
    """A model's tokenizer, vocabulary and chat renderer. It is thread-safe."""

    def __init__(
        self, folder: Path, settings: GenerationConfig | None = None, *, trust_remote_code: bool = False
    ) -> None:
        """Load the tokenizer in `folder`. `settings` may override its chat template and formats."""
        self.checkpoint = checkpoint = Checkpoint(folder)
        try:
            tokenizer = load_tokenizer(checkpoint, trust_remote_code=trust_remote_code)
            self._backend: Tokenizer = tokenizer.backend_tokenizer
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise SetupError(f"{folder}: the tokenizer cannot be loaded: {error}") from None
        self._has_token_types = "token_type_ids" in tokenizer.model_input_names
        self._backend.no_truncation()
        self._backend.no_padding()
        config = checkpoint.config
        size = config.get("vocab_size") or self._backend.get_vocab_size()
        # Some of its ids are past the model's vocabulary.
        self.outgrows_model = max(self._backend.get_vocab().values()) >= size
        self.has_encoder = bool(config.get("is_encoder_decoder"))
        # Each of these may name end tokens that the others do not.
        named = (
            tokenizer.eos_token_id,
            config.get("eos_token_id"),
            checkpoint.generation_config.get("eos_token_id"),
        )
        end_tokens = [
            token for ids in named if ids is not None for token in (ids if isinstance(ids, list) else [ids])
        ]
        self.vocabulary = read_vocabulary(self._backend, size, end_tokens)
        self.added_tokens: dict[str, int] = {
            text: token for text, token in tokenizer.get_added_vocab().items() if token < size
        }
        end_texts = [text for text, token in self.added_tokens.items() if token in self.vocabulary.end_tokens]
        tokenizer.chat_template = tokenizer.chat_template or checkpoint.chat_template
        self.chat = ChatRenderer(tokenizer, settings or GenerationConfig(), end_texts)
        self.added_tokens_in = lru_cache(8)(self._find_added_tokens)  # A model's markup is always the same.
        self.longest_piece = max(map(len, self.vocabulary.pieces))
        self._segments = SegmentCache(
            self._backend,
            {*end_texts, *self._find_added_tokens(str(tokenizer.chat_template))},
            lambda text, max_tokens: self.encode(text, add_special_tokens=False, max_tokens=max_tokens),
        )

    def ignore_case(self) -> None:
        """Make the tokenizer lower-case its input. Call this before any use.

        Special tokens are matched first, and so keep their capitals.
        """
        steps = filter(None, [normalizers.Lowercase(), self._backend.normalizer])
        self._backend.normalizer = normalizers.Sequence(list(steps))

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        max_tokens: int | None = None,
        scope: str | None = None,
    ) -> Tokens:
        """Tokenize a text. With `max_tokens`, it may stop anywhere after it has more tokens than that.

        With a `scope`, the turns that were tokenized for that scope before are not tokenized again.
        """
        if len(text) <= (WINDOW_CHARACTERS if scope is None else SEGMENT_CHARACTERS):
            # Unlike `encode`, this lets other threads run meanwhile.
            return tuple(
                self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
            )
        frame = self.find_frame(is_pair=False) if add_special_tokens else Frame((), (), (), None)
        if scope is not None:
            return frame.before + tuple(self._segments.encode(text, scope, max_tokens)) + frame.after
        tokens, shared = list(frame.before), dict[int, int]()
        for part in encode_in_windows(self._backend, text):
            tokens += map(shared.setdefault, part, part)  # One object for each id, not one for each token.
            if max_tokens is not None and len(tokens) > max_tokens:
                break
        return (*tokens, *frame.after)

    def find_ending(self, text: str, count: int) -> str:
        """Return a suffix of a text that has its last `count` tokens, and not many times more."""
        enough = count + 8  # The first few may change with the text before them.
        length = 4 * enough
        while length < len(text) and len(self.encode(text[-length:], max_tokens=enough)) <= enough:
            length *= 2
        return text[-length:]

    def token_text(self, token: int) -> str:
        """Return a token's name in the vocabulary, such as <|image_pad|>, or "" if it has none."""
        return self._backend.id_to_token(token) or ""

    def encode_beginning(self, text: str, max_tokens: int) -> Beginning:
        """Return a text's first `max_tokens` tokens, without special ones, and whether any text is left out.

        Little more than those is tokenized.
        """
        enough = max_tokens + 8  # The last few may change with the text that follows.
        for characters_a_token in (6, 16, 64):
            tokens = self.encode(text[: (length := enough * characters_a_token)], add_special_tokens=False)
            if len(tokens) > enough or length >= len(text):
                break
        return Beginning(tokens[:max_tokens], is_cut=len(tokens) > max_tokens or length < len(text))

    def find_frame(self, *, is_pair: bool) -> Frame:
        """Return the special tokens that the tokenizer puts around one text, or around two."""
        probe = self._backend.encode("a", "a" if is_pair else None)
        first = [at for at, text in enumerate(probe.sequence_ids) if text == 0]
        second = [at for at, text in enumerate(probe.sequence_ids) if text == 1]
        ids, has_types = tuple(probe.ids), self._has_token_types and any(probe.type_ids)
        return Frame(
            before=ids[: first[0]],
            between=ids[first[-1] + 1 : second[0]] if is_pair else (),
            after=ids[(second or first)[-1] + 1 :],
            with_first=probe.type_ids.count(0) - len(first) if has_types else None,
        )

    def encode_chat(self, text: str, *, max_tokens: int | None = None, scope: str | None = None) -> Tokens:
        """Encode a rendered conversation, with exactly one BOS if the model takes one."""
        if self.chat.writes_special_tokens:
            return self.encode(text, add_special_tokens=False, max_tokens=max_tokens, scope=scope)
        tokens = self.encode(text, max_tokens=max_tokens and max_tokens + 1, scope=scope)
        doubled = len(tokens) > 1 and tokens[0] == tokens[1] and tokens[:1] == self.encode("")
        return tokens[1:] if doubled else tokens

    def tokenize(self, prompt: str | Conversation, *, add_special_tokens: bool) -> Tokens:
        """Return the tokens of a text or a rendered conversation. Refuse one over the size limit."""
        text = prompt if isinstance(prompt, str) else self.chat.render(prompt).text
        _check_size(text)
        if isinstance(prompt, str):
            return self.encode(text, add_special_tokens=add_special_tokens)
        return self.encode_chat(text)

    def _find_added_tokens(self, text: str) -> dict[str, int]:
        """Return the added tokens that occur in a text, with their ids."""
        return {name: token for name, token in self.added_tokens.items() if name.strip() and name in text}

    def find_special_tokens(self, text: str) -> dict[str, int]:
        """Return the special tokens that occur in a text, with their ids."""
        found = self._find_added_tokens(text) if text else {}
        return {name: token for name, token in found.items() if token in self.vocabulary.special}

    def locate(self, text: str) -> Spans:
        """Tokenize a text, and return each token with its start and stop characters.

        The special tokens around it have 0 for both. Raise InvalidRequest if it is over the size limit.
        """
        _check_size(text)
        frame = self.find_frame(is_pair=False)
        before, after = ([(token, 0, 0) for token in tokens] for tokens in (frame.before, frame.after))
        return (*before, *locate_in_windows(self._backend, text), *after)


def _check_size(text: str) -> None:
    """Raise InvalidRequest if a text has too many characters to tokenize at once."""
    if len(text) > MAX_TOKENIZED_CHARACTERS:
        raise InvalidRequest(f"At most {MAX_TOKENIZED_CHARACTERS:,} characters can be tokenized at once.")
