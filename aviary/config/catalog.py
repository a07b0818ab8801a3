"""The model files that come with Aviary."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def catalog_files() -> dict[str, Path]:
    """By file name, less the suffix. A wheel has the folder inside the package, and a checkout beside it."""
    folder = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"
    return {path.stem: path for path in sorted(folder.rglob("*.yaml"))}
