"""`aviary.LLM`: a model in a Python program, with no server. docs/python.md is its manual."""

import sys
import tempfile
import uuid
import warnings
from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, get_args

from tqdm.auto import tqdm

from aviary.api.openai.embeddings import EmbeddingBody
from aviary.api.openai.validation import validated
from aviary.api.tasks.audio import AudioFields
from aviary.api.tasks.rerank import RerankBody
from aviary.cluster.capacity import visible_gpus, without_ray
from aviary.cluster.environment import overridden, prepare_process
from aviary.cluster.preflight import check_models
from aviary.cluster.runners import choose_runner
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.engine.request import Delta, Prepared, Request
from aviary.errors import AviaryError, InvalidRequest, SetupError
from aviary.machine import cache_folder
from aviary.offline.parameters import as_plain, check_adapter, is_conversation, read_request
from aviary.offline.results import Form, Reader, Result, Transcript, Update, make_result
from aviary.offline.session import Session
from aviary.offline.source import one_model, save_checkpoint
from aviary.workers.launchers.processes import ProcessLauncher, keys_for_ray
from aviary.workers.launchers.relay import RelayLauncher
from aviary.workers.launchers.thread import ThreadLauncher

__all__ = ["LLM"]


class LLM:
    """A model and its engine. Use it from one thread at a time.

    `model` is a model file, a Hub id, a folder, a mapping in the model file's layout, or a transformers
    model, which needs `tokenizer`. `settings` has that layout too, and is laid over it; `dtype`, `quantize`,
    `max_total_tokens` and `num_workers` are short for its keys of those names. With `isolated`, the model
    runs in a child process. Several workers run on the Ray cluster at `address`, on the one that this
    process has joined, or else in child processes.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        isolated: bool = False,
        dtype: str | None = None,
        quantize: str | None = None,
        max_total_tokens: int | None = None,
        num_workers: int | None = None,
        settings: Mapping[str, Any] | None = None,
        address: str | None = None,
    ) -> None:
        """Load `model`, which is a model file, Hub id, folder or transformers model, and start its engine.

        `settings` overrides the model file's keys. `isolated` runs the model in a child process, and
        `address` names a Ray cluster for several workers. The class's docstring has the details.
        """
        prepare_process()
        # For each ticket, the request's id and the readers of its unfinished choices.
        self._added: dict[int, tuple[Hashable, dict[int, Reader]]] = {}
        self._tickets: dict[Hashable, int] = {}
        with ExitStack() as cleanup:
            if hasattr(model, "save_pretrained"):
                cache_folder().mkdir(parents=True, exist_ok=True)  # /tmp may be memory.
                folder = cleanup.enter_context(tempfile.TemporaryDirectory("", "model-", cache_folder()))
                model = save_checkpoint(model, tokenizer, Path(folder).absolute())
            elif tokenizer is not None:
                raise SetupError("tokenizer goes with a model in memory. A checkpoint has its own.")
            init = {"dtype": dtype and str(dtype).removeprefix("torch."), "quantize": quantize}
            engine = {
                "model_init_kwargs": init,
                "scheduler": {"policy": {"max_total_tokens": max_total_tokens}},
            }
            shorthands = {"engine_config": engine, "scaling_config": {"num_workers": num_workers}}
            self._config = one_model(one_model(model, settings), shorthands)
            self._open: Session | None = _open_session(self._config, isolated, address)
            cleanup.callback(self._open.close)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the engine, and free the model's memory. Unfinished requests are dropped."""
        self._open, self._added, self._tickets = None, {}, {}
        self._cleanup.close()

    def generate(
        self,
        prompts: str | Iterable[Any],
        *,
        output: Form = "both",
        progress: bool = True,
        per_prompt: Sequence[Mapping[str, Any]] | None = None,
        **parameters: Any,
    ) -> list[Result]:
        """Complete each text or list of token ids, with no chat template, and return the results in order.

        `parameters` are those of /v1/completions, and `per_prompt` has each prompt's changes to them.
        `output` says whether results carry "text", "token_ids" or "both".
        """
        return self._answer(prompts, False, output, progress, per_prompt, parameters)

    def embed(self, texts: str | Iterable[Any], **parameters: Any) -> list[list[float]]:
        """Return each text's vector. `parameters` are those of /v1/embeddings."""
        body = validated(EmbeddingBody, {"model": "", "input": as_plain(texts), **parameters})
        return [array("f", whole.embedding).tolist() for whole in self._run_whole(body.read_request())]

    def rerank(self, query: str, documents: Iterable[str], **parameters: Any) -> list[float]:
        """Return each document's relevance to `query`, in the given order. `parameters` are /v1/rerank's."""
        body = validated(
            RerankBody, {"model": "", "query": query, "documents": list(documents), **parameters}
        )
        return [array("f", whole.embedding)[0] for whole in self._run_whole(body.read_request())]

    def transcribe(
        self, audio: bytes | str | Path, *, translate: bool = False, **parameters: Any
    ) -> Transcript:
        """Transcribe speech, or with `translate` put it into English.

        `audio` is a file, or its bytes. `parameters` are `language`, `prompt` and `temperature`.
        """
        content = audio if isinstance(audio, bytes) else Path(audio).read_bytes()
        [whole] = self._run_whole(
            validated(AudioFields, {"model": "", **parameters}).read_request(content, translates=translate)
        )
        segments = tuple((segment.start, segment.end, segment.text) for segment in whole.segments)
        return Transcript(whole.text.strip(), whole.language, whole.audio_seconds, segments)

    def _run_whole(self, request: Request) -> list[Delta]:
        """Run an embedding, rerank or transcription request, and return each input's whole output.

        If any input failed, raise its error.
        """
        prepared = self._session.prepare(request)
        for warning in prepared.warnings:
            warnings.warn(warning, stacklevel=3)
        [(_, wholes)] = self._session.run([prepared], 1, lambda _: None)
        if error := next((whole.error for whole in wholes if whole.error), None):
            raise error
        return wholes

    def chat(
        self,
        conversations: str | Iterable[Any],
        *,
        output: Form = "both",
        progress: bool = True,
        per_prompt: Sequence[Mapping[str, Any]] | None = None,
        **parameters: Any,
    ) -> list[Result]:
        """Answer each conversation, as `generate` does but through the chat template.

        A conversation is a list of messages, or one user message as text.
        """
        return self._answer(conversations, True, output, progress, per_prompt, parameters)

    def add_request(self, prompt: Any, *, request_id: Hashable = None, **parameters: Any) -> Hashable:
        """Queue a text, a list of token ids or a list of messages for `step`, and return its id."""
        if request_id in self._tickets:
            raise InvalidRequest(f"The request {request_id!r} is still unfinished.", param="request_id")
        request_id = uuid.uuid4().hex if request_id is None else request_id
        prompt = as_plain(prompt)
        request, prepared = self._prepare(prompt, is_conversation(prompt), parameters)
        ticket = self._tickets[request_id] = self._session.submit(prepared)
        self._added[ticket] = request_id, {i: Reader(request, prepared, i) for i in range(request.choices)}
        return request_id

    def step(self) -> list[Update]:
        """Run one engine step, and return the new output of the requests from `add_request`.

        The list may be empty, as during a prefill.
        """
        session, updates = self._session, []
        for (ticket, index), delta in session.step(self._added) if self._added else ():
            request_id, readers = self._added[ticket]
            updates.append(Update(request_id=request_id, **readers[index].read(delta)))
            if delta.is_last:
                del readers[index]
            if not readers:
                del self._added[ticket], self._tickets[request_id]
        return updates

    def abort(self, request_id: Hashable) -> None:
        """Drop a request, if it is unfinished. It gets no more updates."""
        if (ticket := self._tickets.pop(request_id, None)) is not None:
            del self._added[ticket]
            self._session.cancel(ticket)

    def has_unfinished_requests(self) -> bool:
        return bool(self._added)

    @property
    def _session(self) -> Session:
        """The running engine's session. Reading it raises AviaryError after `close`."""
        if not self._open:
            raise AviaryError("This LLM is closed. Make a new one.")
        return self._open

    def _prepare(self, prompt: Any, chat: bool, parameters: Mapping[str, Any]) -> tuple[Request, Prepared]:
        """Validate and tokenize one prompt. Return the parsed request, and its form for the engine.

        `chat` applies the chat template. An `adapter` in `parameters` picks a LoRA adapter.
        """
        parameters = dict(parameters)
        adapter = check_adapter(parameters.pop("adapter", None), self._config.served_ids[1:])
        request = replace(read_request(prompt, parameters, chat=chat), adapter=adapter)
        return request, self._session.prepare(request)

    def _answer(
        self,
        given: Any,
        chat: bool,
        form: Form,
        progress: bool,
        per_prompt: Sequence[Mapping[str, Any]] | None,
        parameters: Mapping[str, Any],
    ) -> list[Result]:
        """Run `given`, one prompt or a list, for `generate` or `chat`, and return the results in order.

        `form` is their `output` argument. An invalid prompt raises before any runs. An output that fails
        later has its `error` set, with a warning.
        """
        session, prompts = self._session, as_plain(given)
        if not isinstance(prompts, list) or (prompts and isinstance(prompts[0], int | Mapping)):
            prompts = [prompts]
        if form not in get_args(Form):
            raise InvalidRequest('output must be "text", "token_ids" or "both".', param="output")
        if per_prompt is not None and len(per_prompt) != len(prompts):
            raise InvalidRequest(f"per_prompt must have {len(prompts)} entries.", param="per_prompt")
        work = []  # All are checked before any runs, so that a bad one wastes nothing.
        for position, prompt in enumerate(prompts):
            try:
                own = {**parameters, **per_prompt[position]} if per_prompt else parameters
                work.append(self._prepare(prompt, chat, own))
            except InvalidRequest as error:
                raise type(error)(f"Prompt {position}: {error}", param=error.param) from None
        results: dict[int, Result] = {}
        window = 2 * self._config.deployment_config.max_ongoing_requests
        with (
            _Bar(len(work), progress) as bar,
            closing(session.run([prepared for _, prepared in work], window, bar.count_tokens)) as ended,
        ):
            for position, wholes in ended:
                results[position] = make_result(prompts[position], *work[position], wholes, form)
                bar.update()
        if errors := [
            output.error for result in results.values() for output in result.outputs if output.error
        ]:
            warnings.warn(f"{len(errors)} outputs have an error. The first: {errors[0]}", stacklevel=3)
        return [results[position] for position in range(len(work))]


class _Bar(tqdm):  # type: ignore[misc]
    def __init__(self, total: int, is_shown: bool) -> None:
        """Create a progress bar for `total` prompts, hidden unless `is_shown`."""
        super().__init__(total=total, unit="prompt", miniters=0, disable=not is_shown)
        self._tokens = 0

    def count_tokens(self, count: int) -> None:
        """Add `count` generated tokens, and update the rate that the bar shows."""
        self._tokens += count
        if not self.disable and (seconds := self.format_dict["elapsed"]):
            self.set_postfix_str(f"{self._tokens / seconds:,.0f} tokens/s", refresh=False)
            self.update(0)


def _runs_on_vllm(config: ModelConfig) -> bool:
    """Return whether vLLM would be chosen as the model's runner on this machine."""
    has_gpu = bool(config.scaling_config.num_gpus_per_worker or (config.may_take_gpu and visible_gpus()))
    with overridden(config.engine_config.env_vars):
        return choose_runner(config, has_gpu=has_gpu).apply(config).engine_config.runner == "vllm"


def _open_session(config: ModelConfig, isolated: bool, address: str | None) -> Session:
    """Start the model's engine, and return a blocking interface to it.

    A single worker runs on a thread, or in a child process if `isolated` or on vLLM. Several run in child
    processes, or on Ray if `address` names a cluster, this process has joined one, or the config needs one.
    """
    version, needs_ray = ModelVersion(config=config, footprint=None), keys_for_ray(config)
    if config.scaling_config.num_workers > 1:
        if not address and (ray := sys.modules.get("ray")) and ray.is_initialized():
            address = ray.get_runtime_context().gcs_address
        if address or needs_ray:
            return Session(version, partial(RelayLauncher, cluster=address))
        return Session(check_models([config], without_ray()).versions[0], ProcessLauncher)
    if address:
        raise SetupError("address applies only to several workers. One runs here, without Ray.")
    if needs_ray and "runtime_env" in needs_ray[0]:
        raise SetupError(
            f"{needs_ray[0]} needs a Ray worker, and one worker runs without. "
            "Remove it, and install what it names here."
        )
    if _runs_on_vllm(config):
        return Session(check_models([config], without_ray()).versions[0], ProcessLauncher)
    return Session(version, ProcessLauncher if isolated else ThreadLauncher)
