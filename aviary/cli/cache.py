"""`aviary pull` and `aviary cache`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from aviary.cli.console import printable, say, say_json, say_table
from aviary.cluster.environment import NO_CLOUD_METADATA, overridden, prepare_process, set_defaults
from aviary.config.loader import load_models
from aviary.machine import cache_folder, format_bytes
from aviary.weights import caches, packed_files
from aviary.weights.fetch import fetch, fetch_adapters, fetch_draft


def pull_models(arguments: Sequence[str]) -> None:
    """Download each model's weights, draft model and adapters, with a progress bar. Skip remote models."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    prepare_process()
    set_defaults(NO_CLOUD_METADATA)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
    )
    for config in load_models(arguments):
        if config.is_remote:
            say(f"{config.model_id}: remote, so there is nothing to download")
            continue
        engine = config.engine_config
        with (
            overridden(engine.env_vars),
            Progress(*columns, console=Console(stderr=True), transient=True) as bars,
        ):
            bar = bars.add_task(printable(config.model_id), total=None)

            def show(done: int, total: int) -> None:
                """Update the progress bar with the bytes downloaded so far."""
                bars.update(bar, completed=done, total=total or None)  # noqa: B023

            folder = fetch(engine, weights=True, progress=show)
            if engine.draft:
                fetch_draft(engine, weights=True, progress=show)
            fetch_adapters(engine, weights=True)
        say(f"{config.model_id}: {folder}")


def show_cache(*, as_json: bool) -> None:
    """Print the downloaded models and the caches on this machine, with their sizes."""
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    entries: list[tuple[str, str, int, Path]] = []
    with suppress(CacheNotFound):
        repositories = (each for each in scan_cache_dir().repos if each.repo_type == "model")
        entries += sorted(("hub", each.repo_id, each.size_on_disk, each.repo_path) for each in repositories)
    for kind in ("s3", *caches.KINDS):
        paths = cache_folder().glob(f"{kind}-v*" if kind == "jax" else f"{kind}-v*/*")
        entries += [
            (kind, packed_files.name_of(path) if kind == "packed" else path.name, size, path)
            for _, size, path in caches.list_entries(paths)
        ]
    if as_json:
        fields = ("kind", "name", "bytes", "path")
        return say_json(
            {"entries": [dict(zip(fields, (*each[:3], str(each[3])), strict=True)) for each in entries]}
        )
    rows = [(kind, name, format_bytes(size), path) for kind, name, size, path in entries]
    total = ("Total", "", format_bytes(sum(entry[2] for entry in entries)), "")
    return say_table(("Kind", "Name", "Size", "Path"), [*rows, total])


def prune_cache(unused_days: float, *, as_json: bool) -> None:
    """Delete the cache entries unused for `unused_days`, and print the space freed."""
    freed = caches.prune(unused_days * 86400)
    if as_json:
        say_json({"freed_bytes": freed})
    else:
        say(f"Freed {format_bytes(freed)}.")
