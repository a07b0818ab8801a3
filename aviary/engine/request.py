"""The one internal request that every protocol becomes, and what the engine makes of it.

A `Request` is prepared into one `Job` for each choice. A job and the tokens it has generated are all the
state there is, so any worker with the same weights can continue it.
"""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal, NamedTuple

from aviary.config.schema import SamplingDefaults
from aviary.engine.formats.description import ChatFormat
from aviary.errors import AviaryError, InvalidRequest

MAX_REQUEST_TOKENS = 1_000_000  # Over all of a request's prompts and choices.

MAX_IMAGES, MAX_IMAGE_BYTES = 64, 20_000_000

Tokens = tuple[int, ...]
Spans = tuple[tuple[int, int, int], ...]  # Each token, and the characters where it starts and stops.
Finish = Literal["stop", "length", "content_filter"]  # Only a remote model gives "content_filter".


class Constraint(NamedTuple):
    """What an answer's text must match: a JSON schema, a regex, a list of choices or a grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str  # The request field that errors name.
    is_strict: bool = True  # If not, keywords that cannot be enforced are ignored.


@dataclass(frozen=True, slots=True, kw_only=True)
class Tools:
    """The functions that a request offers, and which of them the model may or must call."""

    functions: tuple[dict[str, Any], ...]  # OpenAI's function objects.
    mode: Literal["none", "auto", "required"]
    allowed: tuple[str, ...]
    parallel: bool


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def image_mark(source: str, *, is_low: bool = False) -> str:
    """Return the text that stands for an image in a message's content: a hash of its `source` URL or data.

    The message's `images` maps this text to the image. `is_low` records a request for low detail.
    """
    return f"\ufffc{'low' * is_low}{sha256(source.encode(errors='replace')).hexdigest()[:32]}\ufffc"


def is_low_detail(mark: str) -> bool:
    """Return whether an `image_mark` asks for low detail."""
    return mark.startswith("\ufffclow")


def read_data_url(url: str, param: str) -> bytes:
    """Return the bytes of a base64 data URL, whatever its media type, or raise InvalidRequest."""
    header, _, content = url.partition(",")
    if header.lower().startswith("data:") and header.lower().endswith(";base64"):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(content + "==")
    raise InvalidRequest(
        "An image must be a base64 data URL, such as data:image/png;base64,iVBOR...", param=param
    )


IMAGE_MARK = re.compile("(\ufffc(?:low)?[0-9a-f]{32}\ufffc)")


def own_signature(thought: str) -> str:
    """Return a hash of reasoning text, as the `signature` of a thinking block that no provider has signed.

    Clients expect that field. It proves nothing, but tells such blocks from those that a provider signed.
    """
    return sha256(thought.encode()).hexdigest()


class Thinking(NamedTuple):
    """What a request asks of the model's reasoning."""

    effort: Effort | None = None
    budget: int | None = None  # The limit on reasoning tokens.
    is_wanted: bool = False
    params: tuple[str, ...] = ()  # The request fields that ask for it.


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    messages: tuple[dict[str, Any], ...]  # As chat templates take them. See `image_mark`.
    tools: Tools | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    # "turn" begins the assistant's, "continue" goes on with the last message, and "none" adds nothing.
    ending: Literal["turn", "continue", "none"] = "turn"
    answer_schema: Mapping[str, Any] | None = None  # A JSON schema that is shown to the model in the prompt.
    thinking: Thinking = Thinking()  # noqa: RUF009
    may_truncate: bool = False  # If it is too long, drop the oldest turns rather than refuse it.
    image_text: str = ""  # What a template writes for an image, once the marks are known to be images.


class Recording(NamedTuple):
    content: bytes  # The audio file, in any container format.
    language: str | None = None
    translates: bool = False
    temperature: float = 0


class PromptImage(NamedTuple):
    content: bytes  # The image file.
    digest: bytes
    runs: tuple[range, ...]  # The positions of the prompt that its features take.
    grid: tuple[int, int]  # The rows and columns of its features, for models with M-RoPE.
    is_low: bool = False  # The request asks for low detail.


class Allowance(NamedTuple):
    """What is left of a budget, and what each token takes from it."""

    amount: int
    per_prompt_token: int
    per_output_token: int


Prompt = str | Tokens | Conversation
Task = Literal["generate", "embed", "rerank", "transcribe"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One request, in the form that every protocol is translated into."""

    task: Task = "generate"
    prompts: tuple[Prompt, ...]  # For reranking, the documents. For a recording, one text that precedes it.
    queries: tuple[str, ...] = ()  # For reranking: one for all documents, or one for each.
    recording: Recording | None = None
    param: str = "prompt"  # The request field that held the prompts.
    choices: int = 1  # How many answers each prompt gets.
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    fallback_max_tokens: int | None = None  # The protocol's default, if nothing else gives one.
    stop: tuple[str, ...] = ()
    stop_token_ids: Tokens = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # How many alternatives to list with each token's log-probability.
    prompt_logprobs: int | None = None  # The same for the prompt.
    echo: bool = False
    suffix: str | None = None  # For fill-in-the-middle, the text that follows the answer.
    prediction: str = ""  # A text that the answer is expected to repeat much of.
    keeps_stop: bool = False  # The text ends with its stop string.
    shows_special: bool = False
    cache_salt: str = ""  # Only requests with the same one share cached prefixes.
    session: str = ""  # Requests with the same one are best sent to one replica.
    constraint: Constraint | None = None
    keep_last_tokens: int | None = None  # Keep only a prompt's last tokens. -1 keeps as many as fit.
    keep_first_tokens: int | None = None  # The same for the first tokens of a text to embed or rerank.
    document_tokens: int | None = None  # The token limit on each document to rerank.
    input_type: str | None = None  # Names one of an embedding model's prompts.
    dimensions: int | None = None  # The width to shorten each embedding to.
    instruction: str | None = None  # For a reranker that takes one.
    beam_width: int = 1  # Above 1, the choices are the best beams, best first, and come all at once.
    length_penalty: float = 1.0
    adapter: str = ""  # A LoRA adapter's model id.
    priority: int = 0
    background: bool = False  # It runs only on the capacity that live requests leave.
    is_offline: bool = False  # From a batch job or `LLM`, where throughput counts and gaps do not.
    tenant: str = ""
    allowances: tuple[Allowance, ...] = ()  # One for each unit in which its key has a budget.
    stream: str = ""  # The id of a stream that its client may resume. It is also the seed, if none is given.
    seen: tuple[int, ...] = ()  # On resuming, how many of each job's tokens the client has.
    replica: str = ""  # On resuming, the replica that generated those tokens.
    keep_alive_s: float | None = None  # How long an idle on-demand model stays loaded afterwards.
    # The fields below are for a remote model.
    is_streamed: bool = False
    affordable_tokens: int | None = None  # The longest answer that its key's budget has been reserved for.
    # After this wait, a stream's response begins anyway, to keep its connection alive.
    first_token_wait_s: float | None = None

    @property
    def tools(self) -> Tools | None:
        """The tools of the request's conversation, or None."""
        return self.prompts[0].tools if isinstance(self.prompts[0], Conversation) else None

    def check_total(self, tokens: int) -> None:
        """Raise InvalidRequest if `tokens`, the request's total so far, is over `MAX_REQUEST_TOKENS`."""
        if tokens > MAX_REQUEST_TOKENS:
            raise InvalidRequest(
                f"The prompts, times the choices, pass {MAX_REQUEST_TOKENS:,} tokens. Split the request.",
                param=self.param,
            )


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """A job's sampling settings, with all defaults filled in."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    ignore_eos: bool = False
    watermark: bool = False
    beam_width: int = 1
    length_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    stop_token_ids: Tokens = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: str | None = None
    shown_tokens: Tokens = ()  # Special tokens that a later parser needs to see in the text.
    shows_special: bool = False  # Show every special token in the text.
    tokens_in_stops: Tokens = ()  # Special tokens that are part of a stop string.
    keeps_stop: bool = False
    # An end token, and a text such as a call's opener. The token does not end the answer if that follows it.
    unless_followed: tuple[int, str] | None = None


class Reasoning(NamedTuple):
    """The markers around an answer's reasoning, by which the engine counts it and enforces its budget."""

    opener: str
    closer: str
    has_begun: bool = False
    budget: int | None = None
    closing: Tokens = ()  # The closer's tokens, which are forced once the budget is spent.


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One choice of one prompt: all that an engine needs to generate it, or to resume it."""

    prompt: Tokens
    sampling: Sampling
    choice: int = 0
    generated: Tokens = ()
    # If `generated` is empty, the answer begins with these, which are reported as if newly sampled.
    replayed_tokens: Tokens = ()
    prediction: Tokens = ()
    # An answer with this text calls a tool, so its conversation comes back soon.
    call_opener: str | None = None
    stream: str = ""
    starts_text: bool = False  # The output is a text of its own, not the continuation of the prompt's.
    reasoning: Reasoning | None = None
    tenant: str = ""
    cache_scope: str = ""  # Only jobs of one scope share KV blocks.
    adapter: str = ""
    priority: int = 0
    background: bool = False
    is_offline: bool = False
    unpooled: int = 0  # How many leading tokens an embedding's pooling leaves out.
    dimensions: int | None = None  # An embedding is cut to this width, and normalized again.
    first_text: int = 0  # The length of a pair's first text, for a model with token types.
    images: tuple[PromptImage, ...] = ()
    unexpanded_prompt: Tokens = ()  # With one placeholder for each image. vLLM expands those itself.
    is_repeatable: bool = True  # Its seed matters: the caller gave it, or may ask for the stream again.
    is_shortened: bool = False  # A new worker has lowered its `max_tokens`, so reaching that is an error.
    recording: Recording | None = None
    exports_from: int | None = None  # For a prefill group: the first of the blocks that it is to send.

    @property
    def borrows_scores(self) -> bool:
        """Whether this job takes its prompt logprobs from the first choice, which alone computes them."""
        return self.choice > 0 and self.sampling.prompt_logprobs is not None and self.sampling.beam_width == 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Prepared:
    """A validated request's jobs, and what the protocols need to write its response."""

    jobs: tuple[Job, ...]  # The first prompt's choices, then the second's.
    prompt_tokens: int
    echoes: tuple[str, ...] = ()
    chat_format: ChatFormat | None = None
    begins: Literal["turn", "reasoning", "content"] = "turn"  # Where in its turn the prompt leaves the model.
    ignored: tuple[str, ...] = ()  # What the request asked for, to no effect on this model.
    warnings: tuple[str, ...] = ()
    truncated: int = 0  # How many of the inputs to embed or rerank were cut.
    gives_logits: bool = False  # A reranker's scores are not between 0 and 1.
    is_remote: bool = False  # Its jobs and deltas have no token ids, and a chat's deltas come in parts.


@dataclass(slots=True, kw_only=True)
class TokenCounts:
    """A remote request's tokens so far."""

    prompt: int = 0
    cached: int = 0  # The prompt tokens read from the upstream's cache.
    cache_written: int = 0  # The prompt tokens written to it.
    completion: int = 0
    reasoning: int = 0  # The completion tokens that are reasoning.
    is_reported: bool = False  # Whether the upstream gave the counts. If not, some are estimates.


class Logprob(NamedTuple):
    piece: bytes
    logprob: float | None  # None for a prompt's first token.
    top: tuple[tuple[bytes, float], ...]
    shown: bool  # Whether the piece is part of the text.
    top_tokens: Tokens = ()  # The ids of `top`.
    top_shown: tuple[bool, ...] = ()


class Part(NamedTuple):
    """A piece of an answer. A "call" has a function's name, and its "arguments" follow it.

    A "signature" is an upstream's, and ends the reasoning that it signs.
    """

    kind: Literal["reasoning", "signature", "content", "call", "arguments"]
    text: str
    call_id: str = ""
    logprobs: tuple[Logprob, ...] = ()  # For content: those of the tokens that spell it, if asked for.


class Segment(NamedTuple):
    """A stretch of a transcript, with the fields of OpenAI's. The last four describe its whole window."""

    seek: int  # Where its window begins, in hundredths of a second.
    start: float
    end: float
    text: str
    tokens: Tokens
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(slots=True)
class Delta:
    """What a job has produced since its last delta."""

    tokens: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0  # The prompt tokens that came from the prefix cache.
    reasoning_tokens: int = 0
    prefill_s: float = 0  # In a job's first delta: the time since its first step began.
    embedding: bytes = b""  # Little-endian float32. A reranker's has one value.
    finish: Finish | None = None
    stop_string: str | None = None  # The stop string that ended the answer.
    error: AviaryError | None = None
    segments: tuple[Segment, ...] = ()  # A transcript's new segments.
    language: str = ""  # A recording's language.
    audio_seconds: float = 0  # The part of a recording that this delta covers.
    parts: tuple[Part, ...] = ()  # A remote model's chat output, in place of `text`.

    @property
    def is_last(self) -> bool:
        """Whether the job ends with this delta, by finishing or by failing."""
        return self.finish is not None or self.error is not None

    def extend(self, later: "Delta") -> None:
        """Append a later delta to this one."""
        self.tokens += later.tokens
        self.text += later.text
        self.parts += later.parts
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.cached_tokens = max(self.cached_tokens, later.cached_tokens)
        self.reasoning_tokens += later.reasoning_tokens
        self.prefill_s = self.prefill_s or later.prefill_s
        self.embedding += later.embedding
        self.segments += later.segments
        self.language = later.language or self.language
        self.audio_seconds += later.audio_seconds
        self.finish, self.stop_string, self.error = later.finish, later.stop_string, later.error
