"""How an input's rows become requests, and their answers records: as a table, or in OpenAI's format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from aviary.config.schema import ModelConfig
from aviary.errors import AviaryError, InvalidRequest
from aviary.offline.parameters import as_conversation, as_plain, check_adapter, is_conversation
from aviary.offline.rows import openai_record, parse_body
from aviary.rows.lines import Json
from aviary.rows.requests import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    RERANK,
    RESPONSES,
    SCORE,
    InputEntry,
    Row,
    read_requests,
)
from aviary.rows.results import Outcome, error_record

# For each route, the least that a row holds.
_SAMPLE_PROMPTS: Mapping[str, Json] = {
    CHAT: {"messages": as_conversation("Hi")},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    EMBEDDINGS: {"input": "Hi"},
    RERANK: {"query": "Hi", "documents": ["Hi"]},
    SCORE: {"text_1": "Hi", "text_2": "Hi"},
}


def choose_model(config: ModelConfig, given: Mapping[str, Any]) -> tuple[str, Json]:
    """Return the model id for a job's requests, and the job's parameters `given` without `adapter`.

    The id is that of the LoRA adapter if one is named, or else the base model's.
    """
    parameters, adapters = dict(given), config.served_ids[1:]
    if "model" in parameters:
        raise InvalidRequest("The parameter model does not apply here. Remove it.", param="model")
    return check_adapter(parameters.pop("adapter", None), adapters) or config.model_id, parameters


def check_parameters(url: str, parameters: Mapping[str, Any]) -> None:
    """Raise InvalidRequest now for parameters that would fail every row sent to `url`."""
    sample = _SAMPLE_PROMPTS[url]
    if taken := sample.keys() & parameters.keys():
        name = taken.pop()
        raise InvalidRequest(f"The parameter {name} comes from the rows. Remove it.", param=name)
    parse_body(url, {"model": "", **sample, **parameters})


@dataclass(frozen=True, slots=True, kw_only=True)
class Requests:
    """The layout of a file in OpenAI's batch format. `parameters` are defaults for its bodies."""

    model: str
    parameters: Mapping[str, Any]
    replaces_models: bool

    def rows(self, entries: Iterable[InputEntry]) -> Iterator[Row]:
        """Yield a row for each request, with the job's model and parameters as defaults for its body.

        With `replaces_models`, the job's model overrides the request's.
        """
        for row in read_requests(entries):
            body = {"model": self.model, **self.parameters, **row.body}
            yield row._replace(body=body | {"model": self.model} if self.replaces_models else body)

    def record(self, row: Row, outcome: Outcome) -> Json:
        """Return a row's answer or error as a line of OpenAI's batch output."""
        return openai_record(row, outcome)

    def result_kinds(self) -> dict[str, str]:
        """Map each field of OpenAI's batch output to a tag that picks its Parquet type, such as "text"."""
        return {"id": "text", "custom_id": "text", "response": "json", "error": "error"}


@dataclass(frozen=True, slots=True, kw_only=True)
class TableLayout:
    """The layout of a table with a prompt in each row, to which result columns are added."""

    model: str
    parameters: Mapping[str, Any]
    columns: Sequence[str]  # Where a row's prompt may be.
    chat: bool
    embeds: bool
    taken: frozenset[str] = frozenset()  # The input's columns.

    def rows(self, entries: Iterable[InputEntry]) -> Iterator[Row]:
        """Yield a row for each entry, numbered in the input's order."""
        return (self.row(at, entry.line, entry.value, entry.error) for at, entry in enumerate(entries))

    def row(self, position: int, line: int | None, values: Json, error: AviaryError | None = None) -> Row:
        """Build the API request for one table row, whose cells are `values`.

        `position` is its index in the input, and `line` its line number. With an `error`, or no valid prompt,
        the result carries the error instead.
        """
        try:
            if not error:
                url, prompt = self._route(self._prompt(values))
                return Row(position, line, None, url, {"model": self.model, **self.parameters, **prompt})
        except InvalidRequest as fault:
            error = fault
        return Row(position, line, None, "", {}, error)

    def record(self, row: Row, outcome: Outcome) -> Json:
        """Return the result columns for a row's answer or error."""
        found = {"error": error_record(row, outcome)} if isinstance(outcome, AviaryError) else _read(outcome)
        kinds, names = self._kinds(), self.result_kinds()
        return {name: found.get(key) for key, name in zip(kinds, names, strict=True)}

    def result_kinds(self) -> dict[str, str]:
        """Map each result column's name to a tag that picks its Parquet type, such as "text" or "count".

        The names get a suffix such as `_2` if the input has any of them, as an earlier job's output does.
        """
        kinds, suffix, number = self._kinds(), "", 1
        while any(name + suffix in self.taken for name in kinds):
            suffix = f"_{(number := number + 1)}"
        return {name + suffix: kind for name, kind in kinds.items()}

    def _kinds(self) -> dict[str, str]:
        """Map the result columns that this job needs to their type tags, before any renaming for clashes."""
        if self.embeds:
            kind = "text" if self.parameters.get("encoding_format") == "base64" else "vector"
            return {"embedding": kind, "prompt_tokens": "count", "error": "error"}
        text = "texts" if int(float(self.parameters.get("n") or 1)) > 1 else "text"
        kinds = dict.fromkeys(["generated_text", "reasoning_text", "finish_reason"], text)
        kinds |= {"choices": "json"} if self.parameters.keys() & {"tools", "logprobs"} else {}
        return kinds | {"prompt_tokens": "count", "completion_tokens": "count", "error": "error"}

    def _prompt(self, values: Json) -> Any:
        """Return a row's text, token ids or messages. Raise unless exactly one column has a valid prompt."""
        values = {name: as_plain(values.get(name)) for name in self.columns}
        given = [name for name in self.columns if not _is_empty(values[name])]
        if not given:
            raise InvalidRequest(f"The row has no {' or '.join(self.columns)}.", param=self.columns[0])
        if len(given) > 1:
            raise InvalidRequest("The row has both a prompt and messages. Choose one with --column.")
        prompt = values[name := given[0]]
        if name != "prompt" and isinstance(prompt, str) and prompt.lstrip().startswith("["):
            with suppress(ValueError):  # A CSV cell can only hold them as text.
                if is_conversation(parsed := from_json(prompt)) and "role" in parsed[0]:
                    return parsed
        if name == "messages" and not is_conversation(prompt):
            raise InvalidRequest("messages must be a JSON list of objects with role and content.", param=name)
        is_tokens = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (isinstance(prompt, str) or is_tokens or is_conversation(prompt)):
            raise InvalidRequest(f"{name} must be a text, a list of token ids or of messages.", param=name)
        return prompt

    def _route(self, prompt: Any) -> tuple[str, Json]:
        """Return the URL that answers this prompt, and the body's field that carries it."""
        if self.chat or is_conversation(prompt):
            return CHAT, {"messages": as_conversation(prompt)}
        return (EMBEDDINGS, {"input": prompt}) if self.embeds else (COMPLETIONS, {"prompt": prompt})


Layout = Requests | TableLayout


def _is_empty(value: Any) -> bool:
    """Return whether a cell is None, an empty list or blank text."""
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _read(body: Json) -> Json:
    """Extract the result columns from a route's response body."""
    if "data" in body:
        return {"embedding": body["data"][0]["embedding"], **body["usage"]}
    choices = body["choices"]
    messages = [choice.get("message") or {"content": choice["text"]} for choice in choices]
    columns = {
        "generated_text": [message["content"] for message in messages],
        "reasoning_text": [message.get("reasoning_content") for message in messages],
        "finish_reason": [choice["finish_reason"] for choice in choices],
    }
    found = {name: values if len(values) > 1 else values[0] for name, values in columns.items()}
    return found | {"choices": choices, **body["usage"]}
