"""`aviary bench`."""

import asyncio
from collections.abc import Sequence
from typing import Any

from aviary.bench.measure import connect
from aviary.bench.workloads import Replay, Workload
from aviary.cli.console import note, say, say_json

_ROW = "{:>7}  {:>8}  {:>6}  {:>12}  {:>12}  {:>6}  {:>26}  {:>29}"
_HEADINGS = (
    "Clients",
    "Requests",
    "Failed",
    "Output tok/s",
    "Prompt tok/s",
    "Cached",
    "First token p50/90/99, ms",
    "Between chunks p50/90/99, ms",
)


def run_bench(
    url: str,
    model: str | None,
    key: str | None,
    sweep: Sequence[Workload | Replay],
    seed: int | None,
    *,
    as_json: bool,
) -> None:
    """Run each workload of a sweep against a server, print the results, and exit 1 on failures."""

    async def measure_all() -> dict[str, Any]:
        """Run the benchmark's workloads in turn, and return {"model", "runs"} with each one's results.

        It prints a table row for each, unless JSON is asked for.
        """
        runs = []
        async with connect(url, key) as target:
            name = model or await target.only_model()
            for index, workload in enumerate(sweep):
                runs.append(await target.measure(name, workload, None if seed is None else seed + index))
                if not as_json:
                    say(
                        (f"{name}\n{_ROW.format(*_HEADINGS)}\n" if index == 0 else "") + _format_row(runs[-1])
                    )
        return {"model": name, "runs": runs}

    report = asyncio.run(measure_all())
    if as_json:
        say_json(report)
    if failures := [run["first_failure"] for run in report["runs"] if run["failed"]]:
        note(f"Some requests failed. {failures[0]}")
        raise SystemExit(1)


def _format_row(run: dict[str, Any]) -> str:
    """Return one workload's results as a row of the table."""
    counts = (
        run[name] for name in ("clients", "requests", "failed", "output_tokens_per_s", "prompt_tokens_per_s")
    )
    latencies = (
        " / ".join("-" if value is None else f"{value:.0f}" for value in run[name].values())
        for name in ("first_token_ms", "between_chunks_ms")
    )
    cached = f"{run['cached_tokens'] / max(run['prompt_tokens'], 1):.0%}"
    return _ROW.format(*counts, cached, *latencies)
