"""Checkpoints on the Hugging Face Hub, through its standard cache."""

import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from aviary.errors import SetupError
from aviary.weights.snapshot import (
    MODEL,
    Layout,
    Progress,
    find_gap,
    is_damaged,
    metadata_names,
    weight_names,
)
from aviary.weights.transfer import Advance, download_all


def fetch_from_hub(
    repo: str, revision: str | None, layout: Layout = MODEL, *, weights: bool, progress: Progress
) -> Path:
    """Use the cache, with no network, if it has what is needed."""
    cache = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    cached = _cached_snapshot(cache, revision or "main")
    if cached and not find_gap(cached, layout, weights=True):
        return cached
    try:
        return _download(repo, revision or "main", cache, layout, weights=weights, progress=progress)
    except errors.GatedRepoError:
        raise SetupError(
            f"{repo} is gated. Ask for access at https://huggingface.co/{repo}, "
            "then set HF_TOKEN or run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(
            f"{repo} is neither a folder nor a model on the Hub. Check the spelling; "
            "for a private model, set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"{repo} has no revision {revision!r}. Check model_init_kwargs.revision.") from None
    except errors.HfHubHTTPError as error:
        raise SetupError(
            f"The Hub answered {error.response.status_code} for {repo}. Check the spelling and HF_TOKEN."
        ) from None
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        # A tool that downloads by commit leaves no ref.
        whole = [folder for folder in cache.glob("snapshots/*") if not find_gap(folder, layout, weights=True)]
        if revision is None and len(whole) == 1:
            return whole[0]
        raise SetupError(
            f"{repo} is not in the cache at {cache.parent}, and the download failed: {error}"
        ) from None


def _cached_snapshot(cache: Path, revision: str) -> Path | None:
    ref = cache / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    return cache / "snapshots" / commit if re.fullmatch(r"[0-9a-f]{40}", commit) else None


def _download(
    repo: str, revision: str, cache: Path, layout: Layout, *, weights: bool, progress: Progress
) -> Path:
    info = huggingface_hub.model_info(repo, revision=revision, files_metadata=True, timeout=30)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    folder = cache / "snapshots" / str(info.sha)

    def download(name: str, advance: Advance) -> None:
        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

            def update(self, n: float | None = 1) -> None:
                advance(int(n or 0))

        damaged = is_damaged(folder / name)
        huggingface_hub.hf_hub_download(repo, name, revision=info.sha, tqdm_class=Bar, force_download=damaged)

    # The weights come last, so a snapshot that has them has everything.
    download_all({name: sizes[name] for name in metadata_names(sizes, layout)}, download, lambda *_: None)
    names = weight_names(folder, layout, sizes)
    if missing := [name for name in names if name not in sizes]:
        raise SetupError(f"{repo} has no {missing[0]}. Weights must be safetensors or PyTorch files.")
    if weights:
        download_all({name: sizes[name] for name in names}, download, progress)
    if gap := find_gap(folder, layout, weights=weights):
        raise SetupError(f"{repo}: {gap}.")
    if revision != info.sha:
        ref = cache / "refs" / revision
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(str(info.sha))
    return folder
