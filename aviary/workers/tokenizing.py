"""Holds a replica's input processor, which checks requests and turns text into tokens and back."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from aviary.config.schema import ModelConfig
from aviary.engine.limits import Limits
from aviary.engine.request import IMAGE_MARK, Conversation, Prepared, Prompt, Request, Spans, Tokens
from aviary.engine.vllm.support import refuse_unsupported
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import InvalidRequest, SetupError
from aviary.files import stamp_of
from aviary.modeling.checkpoint import Checkpoint
from aviary.workers.messages import Detokenize, Locate, Tokenize

if TYPE_CHECKING:
    from aviary.engine.inputs.processor import InputProcessor

_CACHED_TEMPLATES = 8
_SHORT_CHARACTERS, _SHORT_MESSAGES = 1000, 8  # Such a prompt is prepared in a fraction of a millisecond.
_hiding = threading.Lock()


@contextmanager
def _torch_hidden() -> Iterator[None]:
    """Keep transformers from importing torch. A replica only tokenizes, and this saves 250 MB."""
    modules: dict[str, Any] = sys.modules
    with _hiding:
        # Converting a GGUF file imports transformers first, which then counts on finding torch.
        is_hidden = "transformers" not in modules and modules.setdefault("torch", None) is None
        try:
            yield
        finally:
            if is_hidden:
                del modules["torch"]


def import_input_processor(*, owns_process: bool) -> type["InputProcessor"]:
    """Import InputProcessor lazily, since transformers takes seconds to load.

    With `owns_process`, nothing else in the process needs torch, so it is hidden from the import.
    """
    with _torch_hidden() if owns_process else nullcontext():
        from aviary.engine.inputs.processor import InputProcessor
    return InputProcessor


class Tokenizing:
    """A replica's input processor. Call `load` first. The methods block, and are thread-safe."""

    def __init__(self, config: ModelConfig, *, owns_process: bool) -> None:
        """Store the config, and load nothing yet. `owns_process` says that nothing else here needs torch."""
        self._config, self._owns_process = config, owns_process
        self._processor: InputProcessor | None = None
        self._stamp: object = None  # The stamp of the files that the processor was made from.
        self._loading = threading.Lock()
        self._by_template: LRUCache[str, InputProcessor] = LRUCache(_CACHED_TEMPLATES)
        self._warm_prompt_types: set[type] = set()  # The first chat is slow, since it probes the template.

    def load(self, folder: Path) -> Vocabulary:
        """Load the checkpoint's tokenizer, unless its files are unchanged, and return its vocabulary."""
        with self._loading:
            stamp = folder, stamp_of(folder)
            if stamp != self._stamp or not self._processor:
                self._processor, self._stamp = self._read(self._config, folder), stamp
                self._folder, self._own_template = folder, Checkpoint(folder).chat_template
                self._by_template.clear()
                self._warm_prompt_types.clear()
            return self._processor.tokenizer.vocabulary

    def unload(self) -> None:
        self._processor = None
        self._by_template.clear()

    def prepare(self, request: Request, limits: Limits, chat_template: str | None = None) -> Prepared:
        """Validate a request against the engine's `limits`, and tokenize it into a job for each sequence.

        `chat_template` is an on-demand LoRA adapter's own, if it has one.
        """
        prepared = self._processor_for(chat_template).prepare(request, limits)
        if self._config.engine_config.runner == "vllm":
            refuse_unsupported(prepared.jobs[0], self._config)
        if not request.adapter:
            self._warm_prompt_types.add(type(request.prompts[0]))
        return prepared

    def is_quick(self, request: Request) -> bool:
        """Return whether a request is so short and plain that it can be tokenized on the event loop."""
        has_extras = request.adapter or request.constraint or request.prediction or request.suffix
        if request.task != "generate" or len(request.prompts) > 1 or has_extras or request.logit_bias:
            return False
        return type(prompt := request.prompts[0]) in self._warm_prompt_types and _is_short_text(prompt)

    def answer(
        self, query: Tokenize | Detokenize | Locate, chat_template: str | None = None
    ) -> Tokens | Spans | str:
        """Answer a query with token ids, their spans in the text, or decoded text."""
        processor = self._processor_for(chat_template)
        if isinstance(query, Tokenize):
            return processor.tokenize(query.prompt, query.model, add_special_tokens=query.add_special_tokens)
        if isinstance(query, Locate):
            return processor.tokenizer.locate(query.text)
        processor.check_tokens(query.tokens, "tokens")
        return processor.tokenizer.vocabulary.decode(query.tokens, keep_special=True)

    def _processor_for(self, template: str | None) -> "InputProcessor":
        """Return the input processor for an adapter's chat `template`, building and caching it if needed.

        It is the model's own processor if there is no template, or if the model file sets one.
        """
        assert self._processor
        generation = self._config.engine_config.generation
        is_set_by_model_file = generation.chat_template or generation.prompt_format
        if not template or template == self._own_template or is_set_by_model_file:
            return self._processor
        with self._loading:
            if template not in self._by_template:
                try:
                    self._by_template[template] = self._read(
                        self._config.with_chat_template(template), self._folder
                    )
                except SetupError:
                    raise InvalidRequest(
                        "The adapter's chat template cannot be read.", param="model"
                    ) from None
            return self._by_template[template]

    def _read(self, config: ModelConfig, folder: Path) -> "InputProcessor":
        """Build an input processor from a checkpoint's folder. Any failure is raised as SetupError."""
        kind = import_input_processor(owns_process=self._owns_process)
        try:
            return kind(config, folder)
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"{folder}: the tokenizer cannot be loaded: {error!r}") from None


def _is_short_text(prompt: Prompt) -> bool:
    """Return whether a prompt is short, and has no tools, images, schema or template options."""
    if not isinstance(prompt, Conversation):
        return len(prompt) <= _SHORT_CHARACTERS
    if prompt.tools or prompt.answer_schema or prompt.template_options:
        return False
    if len(prompt.messages) > _SHORT_MESSAGES:
        return False
    values = [value for message in prompt.messages for value in message.values()]
    return (
        all(isinstance(value, str) for value in values)
        and sum(map(len, values)) <= _SHORT_CHARACTERS
        and not any(map(IMAGE_MARK.search, values))
    )
