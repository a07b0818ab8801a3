"""Commands that call a running service."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from aviary.cli.console import note, reporting_errors, say_json
from aviary.cli.options import Json
from aviary.errors import AviaryError, InvalidRequest
from aviary.files import decode_text

if TYPE_CHECKING:
    from aviary.client.endpoint import Endpoint

app = typer.Typer()


def _service(url: str | None, key: str | None) -> "Endpoint":
    """Return the service's endpoint, from the flags or else the environment."""
    from aviary.client.settings import service_endpoint

    return service_endpoint(url, key, announce=True)


def _served_models(context: typer.Context, incomplete: str) -> list[str]:
    """Return the served models' ids that begin with `incomplete`, for shell completion."""
    from dataclasses import replace

    from aviary.client.calls import list_models
    from aviary.client.settings import service_endpoint

    try:
        service = service_endpoint(context.params.get("url"), context.params.get("api_key"))
        names = [str(card["id"]) for card in list_models(replace(service, timeout_s=2))]
    except AviaryError:
        return []
    # The shell puts a name on the command line unquoted.
    return [name for name in names if name.startswith(incomplete) and re.fullmatch(r"[\w./:@+-]+", name)]


def _piped(prompt: str) -> str:
    """Return the prompt, or the text of standard input if the prompt is `-`."""
    if prompt != "-":
        return prompt
    try:
        text = decode_text(sys.stdin.buffer.read()).strip()
    except UnicodeDecodeError:
        raise InvalidRequest("Standard input is not UTF-8 text. Convert it to UTF-8.") from None
    if not text:
        raise InvalidRequest("`--prompt -` reads standard input, and that is empty.")
    return text


_MODEL = typer.Option("--model", "-m", autocompletion=_served_models, help="A served model's id.")
_MODELS = typer.Option("--model", "-m", autocompletion=_served_models, help="A model's id. Repeatable.")

Url = Annotated[str | None, typer.Option(help="By default AVIARY_URL, or else the local service.")]
Key = Annotated[str | None, typer.Option(help="By default AVIARY_TOKEN, or else AVIARY_API_KEY.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="By default, the model's own limit.")]
Temperature = Annotated[float | None, typer.Option(min=0, help="0 always takes the likeliest token.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampled answers repeatable.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat format.")]


@app.command()
def models(
    metadata: Annotated[bool, typer.Option("--metadata", help="Follow each id with its details.")] = False,
    url: Url = None,
    api_key: Key = None,
) -> None:
    """List the models that are served."""
    from aviary.cli.client.query import show_models

    with reporting_errors():
        show_models(_service(url, api_key), metadata=metadata)


@app.command()
def metadata(model: Annotated[list[str], _MODELS], url: Url = None, api_key: Key = None) -> None:
    """Print models' details as JSON."""
    from aviary.client.calls import describe_model

    with reporting_errors():
        service = _service(url, api_key)
        say_json([describe_model(service, each) for each in model])


@app.command()
def query(
    model: Annotated[list[str], _MODELS],
    prompt: Annotated[
        list[str] | None, typer.Option("--prompt", "-p", help="Repeatable. `-` reads standard input.")
    ] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(help="A text file of prompts, in place of --prompt.")
    ] = None,
    separator: Annotated[str, typer.Option(help="What stands between the file's prompts.")] = "----",
    output_file: Annotated[Path, typer.Option(help="Where the answers are saved.")] = Path(
        "aviary-output.json"
    ),
    print_stats: Annotated[
        bool, typer.Option("--print-stats", help="Print each whole response, not only its text.")
    ] = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    raw: Raw = False,
    url: Url = None,
    api_key: Key = None,
) -> None:
    """Send each prompt to each model, and save the answers."""
    from aviary.cli.client.query import query_models
    from aviary.client.files import check_writable, read_prompts

    with reporting_errors():
        prompts = read_prompts(prompt_file, separator) if prompt_file else list(map(_piped, prompt or ()))
        if not prompts:
            raise InvalidRequest("Give a prompt with --prompt, or a file of them with --prompt-file.")
        if prompt and prompt_file:
            note("Note: --prompt is left out, as --prompt-file takes its place.")
        check_writable(output_file, prompt_file)
        options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        service = _service(url, api_key)
        query_models(service, model, prompts, options, output_file, chat=not raw, print_stats=print_stats)


@app.command()
def stream(
    model: Annotated[str, _MODEL],
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="`-` reads standard input.")],
    print_stats: Annotated[
        bool, typer.Option("--print-stats", help="End with the last chunk, and the speed.")
    ] = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    raw: Raw = False,
    url: Url = None,
    api_key: Key = None,
) -> None:
    """Print one answer as it is written."""
    from aviary.cli.client.query import stream_answer
    from aviary.client.calls import as_prompt

    with reporting_errors():
        options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        question = as_prompt(_piped(prompt), chat=not raw)
        stream_answer(_service(url, api_key), model, question, options, stats=print_stats)


@app.command()
def chat(
    named: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", autocompletion=_served_models, help="The same as --model."),
    ] = None,
    model: Annotated[str | None, _MODEL] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    url: Url = None,
    api_key: Key = None,
) -> None:
    """Talk with a model in the terminal."""
    from aviary.cli.client.chat import Chat

    with reporting_errors():
        if named and model and named != model:
            raise InvalidRequest(f"Both {named!r} and --model {model!r} name a model. Give one.")
        options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        Chat(_service(url, api_key), named or model, system, options).run()


@app.command()
def evaluate(
    input_file: Annotated[Path, typer.Option(help="What `aviary query` saved.")] = Path("aviary-output.json"),
    evaluation_file: Annotated[Path, typer.Option(help="Where the ranks are saved.")] = Path(
        "evaluation-output.json"
    ),
    evaluator: Annotated[
        str,
        typer.Option(
            autocompletion=_served_models,
            help="The judge: a served model, one at --evaluator-url, or OpenAI's gpt-4 with GPT4_API_KEY.",
        ),
    ] = "gpt-4",
    evaluator_url: Annotated[
        str | None, typer.Option(help="Any OpenAI-compatible server that has the judge.")
    ] = None,
    evaluator_key: Annotated[
        str | None, typer.Option(envvar="AVIARY_EVALUATOR_KEY", help="That server's key.")
    ] = None,
    url: Url = None,
    api_key: Key = None,
) -> None:
    """Have a model rank the answers that `aviary query` saved."""
    from aviary.cli.client.evaluate import evaluate_answers, find_judge
    from aviary.client.files import check_writable, read_answers
    from aviary.client.settings import service_endpoint

    with reporting_errors():
        answers = read_answers(input_file)
        check_writable(evaluation_file, input_file)
        judge = find_judge(service_endpoint(url, api_key), evaluator, evaluator_url, evaluator_key)
        evaluate_answers(judge, answers, evaluation_file)


@app.command()
def bench(
    url: Annotated[
        str, typer.Option(envvar="AVIARY_URL", help="With or without /v1.")
    ] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="By default, the only one there is.")
    ] = None,
    workload: Annotated[str, typer.Option(help="single, chat, prefix, prefill or long.")] = "chat",
    concurrency: Annotated[str | None, typer.Option(help="Clients, or a sweep such as 1,4,16.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, max=100_000, help="For each concurrency.")] = None,
    prompt_tokens: Annotated[str | None, typer.Option(help="A number, or a range such as 16-128.")] = None,
    output_tokens: Annotated[str | None, typer.Option(help="A number, or a range.")] = None,
    trace: Annotated[
        list[Path] | None,
        typer.Option(
            help="Replay recorded conversations in place of a workload: a file, or a folder of them."
        ),
    ] = None,
    turns: Annotated[int | None, typer.Option(min=1, help="The most to replay of each conversation.")] = None,
    shrink: Annotated[
        int,
        typer.Option(min=1, max=64, help="Divides the lengths in a trace without text, to fit a context."),
    ] = 1,
    longest_pause_s: Annotated[float, typer.Option(min=0, help="A trace's pauses are cut to this.")] = 60,
    seed: Annotated[
        int | None, typer.Option(help="For the prompts. Used twice, it hits the prefix cache.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar=["AVIARY_API_KEY", "AVIARY_TOKEN"])] = None,
    as_json: Json = False,
) -> None:
    """Load any OpenAI-compatible server, and report its throughput and latency."""
    from aviary.bench.workloads import plan_replay, plan_sweep
    from aviary.cli.bench import run_bench

    with reporting_errors(as_json=as_json):
        if trace and (requests or prompt_tokens or output_tokens or workload != "chat"):
            raise InvalidRequest(
                "A --trace has its own requests. Leave out --workload, --requests and the lengths."
            )
        if not trace and (turns or shrink > 1):
            raise InvalidRequest("--turns and --shrink apply only to a --trace.")
        sweep = (
            plan_replay(trace, concurrency, turns, shrink, longest_pause_s)
            if trace
            else plan_sweep(workload, concurrency, requests, prompt_tokens, output_tokens)
        )
        run_bench(url, model, api_key, sweep, seed, as_json=as_json)
