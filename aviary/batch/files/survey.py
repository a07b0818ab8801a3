"""Looks through an input before any engine starts: which layout it has, and whether it can run at all."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from aviary.batch.files.columns import DEFAULT_COLUMNS, no_such_column
from aviary.batch.files.layouts import Layout, Requests, TableLayout, check_parameters, choose_model
from aviary.batch.files.source import Source
from aviary.config.schema import ModelConfig, SamplingDefaults
from aviary.errors import InvalidRequest
from aviary.rows.requests import COMPLETIONS

if TYPE_CHECKING:
    from aviary.cluster.version import ModelVersion

_MAX_COLUMNS = 10_000


def choose_layout(
    source: Source,
    version: "ModelVersion",
    given: Mapping[str, Any],
    column: str | None,
    chat: bool,
    note: Callable[[str], None],
) -> Layout:
    """Scan the input, and return how to read it: as OpenAI's batch format (`Requests`) or as a table.

    `given` has the job's request parameters, and `column` and `chat` are its options of those names. Raise if
    a table has no column of prompts. `note` gets hints for the user.
    """
    config, embeds = version.config, version.embeds
    model, parameters = choose_model(config, given)
    names: dict[str, None] = {}
    requests = rows = 0
    names_ours = names_others = False
    for _, value, error, _ in source.entries():
        rows += not error
        names |= dict.fromkeys(value)
        if len(names) > _MAX_COLUMNS:
            raise InvalidRequest(f"the rows may have {_MAX_COLUMNS:,} different columns.")
        if isinstance(body := value.get("body"), dict) and value.keys() & {"custom_id", "url"}:
            requests += 1
            names_ours |= body.get("model") in config.served_ids
            names_others |= body.get("model") not in (None, *config.served_ids)
    wanted = [column] if column else DEFAULT_COLUMNS
    has_prompts = bool(names.keys() & set(wanted))
    if requests and not column and (not has_prompts or requests > rows / 2):
        if chat:
            raise InvalidRequest("--chat does not apply to OpenAI's format, where each row names its route.")
        if replaces := names_others and not names_ours:
            note(f"Note: the requests name other models. All are run on {model}.")
        return Requests(model=model, parameters=parameters, replaces_models=replaces)
    if rows and not has_prompts:
        raise no_such_column(wanted, names)
    if unused := sorted(names.keys() & SamplingDefaults.model_fields.keys()):
        note(f"Note: the column {unused[0]} is only copied. For settings by row, use OpenAI's batch format.")
    return TableLayout(
        model=model, parameters=parameters, columns=wanted, chat=chat, embeds=embeds, taken=frozenset(names)
    )


def count_rows(source: Source, layout: Layout, config: ModelConfig, note: Callable[[str], None]) -> int:
    """Return the number of input rows, invalid ones included. `note` gets hints for the user.

    Raise InvalidRequest if no row can run, or if the job's parameters are invalid for the rows' routes.
    """
    total, urls, first_bad = 0, set(), None
    for row in layout.rows(source.entries()):
        total += 1
        if row.error:
            first_bad = first_bad or row
        else:
            urls.add(row.url)
    if not urls:
        cause = f" Line {first_bad.line}: {first_bad.error}" if first_bad else ""
        raise InvalidRequest(f"there is no row that can be run.{cause}")
    for url in urls:
        check_parameters(url, layout.parameters)
    lengths = layout.parameters.get("max_tokens"), config.engine_config.generation.generate_kwargs.max_tokens
    if COMPLETIONS in urls and isinstance(layout, TableLayout) and lengths == (None, None):
        note("Note: prompts are continued for 16 tokens, as on /v1/completions. See --max-tokens and --chat.")
    return total
