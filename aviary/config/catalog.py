"""The model files that come with Aviary."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def catalog_files() -> dict[str, Path]:
    """Return the bundled model files by their stems.

    A wheel has their folder inside the package, and a checkout has it beside the package.
    """
    folder = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"
    return {path.stem: path for path in sorted(folder.rglob("*.yaml"))}
