"""`aviary models`, `metadata`, `query` and `stream`."""

from pathlib import Path

from aviary.cli.client.output import Printer, write
from aviary.cli.console import note, say, say_json
from aviary.client import calls, files
from aviary.client.endpoint import Endpoint, Json, NoService, ResponseError
from aviary.client.settings import locate


def show_models(service: Endpoint, *, metadata: bool) -> None:
    """Print each served model's id, and with `metadata` its whole card."""
    for card in (cards := calls.list_models(service)):
        say(str(card["id"]))
        if metadata:
            say_json(card)
    if not cards:
        note("No model is deployed, or none that this key may use.")


def query_models(
    service: Endpoint,
    models: list[str],
    prompts: list[str],
    options: Json,
    output: Path,
    *,
    chat: bool,
    print_stats: bool,
) -> None:
    """Send each prompt to each model, and print and save the answers. Exit 1 if any failed."""
    answers: files.Answers = {}
    failures = 0
    try:
        for prompt in prompts:
            if len(prompts) > 1:
                note(f"> {_first_line(prompt)}")
            for model in models:
                try:
                    answer = calls.complete(
                        *locate(model, service), calls.as_prompt(prompt, chat=chat), options
                    )
                except ResponseError as error:
                    if isinstance(error, NoService) or error.status_code == 401:
                        raise
                    note(f"Error: {model}: {error}")
                    failures += 1
                    continue
                text = calls.text_of(answer)
                answers.setdefault(prompt, []).append({"model": model, "result": text, "stats": answer})
                say(f"{model}:")
                if print_stats:
                    say_json(answer)
                else:
                    write(f"{text}\n")
    finally:
        if answers:  # A run that got nothing leaves the last run's file alone.
            save_answers(output, answers)
    if failures:
        raise SystemExit(1)


def save_answers(output: Path, answers: files.Answers) -> None:
    """Write models' answers to `output`. An existing file at a default path is first renamed."""
    earlier = files.set_aside(output)
    files.write_answers(output, answers)
    note(f"Saved in {output}." + (f" The earlier one is now {earlier}." if earlier else ""))


def stream_answer(service: Endpoint, model: str, prompt: calls.Prompt, options: Json, *, stats: bool) -> None:
    """Print one answer as it arrives, and with `stats` its last chunk and its speed."""
    printer = Printer()
    printer.show(calls.stream(*locate(model, service), prompt, options))
    if stats:
        say_json(printer.last_chunk)
        note(printer.summary())


def _first_line(prompt: str) -> str:
    """Return a prompt's first line, cut to 100 characters, with "..." if there is more."""
    line = prompt.partition("\n")[0][:100]
    return line if line == prompt else f"{line}..."
