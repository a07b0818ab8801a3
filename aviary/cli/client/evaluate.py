"""`aviary evaluate`."""

from pathlib import Path

from aviary.cli.client.output import harmless
from aviary.cli.client.query import save_answers
from aviary.cli.console import note
from aviary.client import files, settings
from aviary.client.endpoint import Endpoint, Json, NoService, ResponseError, api_root
from aviary.client.judge import Judge


def find_judge(service: Endpoint, model: str, url: str | None, key: str | None) -> Judge:
    """Return the LLM judge that ranks answers: `model` at `url`, or else at OpenAI or on `service`."""
    if url:
        hints = "Check --evaluator-url.", "Put a valid one in AVIARY_EVALUATOR_KEY."
        return Judge(Endpoint(api_root(url, "--evaluator-url"), (key or "").strip(), *hints), model)
    if model != "gpt-4":
        return Judge(*settings.locate(model, service))
    try:
        return Judge(settings.openai_endpoint("GPT4_API_KEY"), model)
    except ResponseError:
        raise ResponseError(
            "Choose a judge with --evaluator MODEL, or set GPT4_API_KEY to send the answers to OpenAI."
        ) from None


def evaluate_answers(judge: Judge, answers: files.Answers, output: Path) -> None:
    """Have the judge rank each prompt's answers, and print and save the ranks. Exit 1 if any failed."""
    ranked: files.Answers = {}
    try:
        for prompt, entries in answers.items():
            try:
                ranks = judge.rank(prompt, [entry["result"] for entry in entries])
            except ResponseError as error:
                if isinstance(error, NoService) or error.status_code in (401, 404):
                    raise
                note(f"Error: {prompt[:60]!r} was not ranked. {error}")
                continue
            ranked[prompt] = [
                {key: value for key, value in entry.items() if key != "stats"} | {"rank": rank}
                for entry, rank in zip(entries, ranks, strict=True)
            ]
            _print_table(prompt, ranked[prompt])
    finally:
        if ranked:
            save_answers(output, ranked)
    if len(ranked) < len(answers):
        raise SystemExit(1)


def _print_table(prompt: str, entries: list[Json]) -> None:
    """Print a prompt and a table of its answers, best first."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.HORIZONTALS, show_lines=True, pad_edge=False)
    for heading in ("Model", "Rank", "Response"):
        table.add_column(heading, overflow="fold", no_wrap=heading != "Response")
    for entry in sorted(entries, key=lambda entry: entry["rank"]):
        table.add_row(*(Text(harmless(str(entry[key]))) for key in ("model", "rank", "result")))
    Console().print(Text(harmless(prompt), style="bold"), table)
