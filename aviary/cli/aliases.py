"""`aviary alias`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aviary.cli.connect import connect
from aviary.cli.console import say, say_json
from aviary.config.service import check_label
from aviary.errors import SetupError
from aviary.service.control import ListAliases, RemoveAlias, SetAlias


def manage_alias(
    name: str | None, models: Sequence[str], address: str | None, *, remove: bool, as_json: bool
) -> None:
    """Set, remove or list aliases, as the arguments of `aviary alias` ask."""
    if remove and (models or not name):
        raise SetupError("--remove takes an alias's name, and no model.")
    shares = dict(map(_read_share, models))
    if len(shares) < len(models) or (models and not any(shares.values())):
        raise SetupError("Name each model once, and give at least one a share above 0.")
    if name and models:
        try:
            check_label(name)
        except ValueError as error:
            raise SetupError(f"A name {error}.") from None
    control, _ = connect(address)
    if name and remove:
        control.run(RemoveAlias(name))
    elif name and models:
        control.run(SetAlias(name, {model: share for model, share in shares.items() if share}))
    aliases = [alias for alias in control.run(ListAliases()) if name in (None, alias["name"])]
    if as_json:
        say_json({"aliases": {alias["name"]: alias["models"] for alias in aliases}})
    elif name and not aliases and not remove:
        raise SetupError(f"There is no alias {name!r}. Make it with `aviary alias {name} MODEL`.")
    elif aliases or remove:
        say("\n".join(map(_describe, aliases)) or f"{name}: removed")


def _describe(alias: dict[str, Any]) -> str:
    """Return one line with an alias's models, their percentages, and any that are not served."""
    shares = alias["models"]
    serving = ", ".join(f"{model} {share / sum(shares.values()):.0%}" for model, share in shares.items())
    missing = f" (not being served: {', '.join(alias['missing'])})" if alias["missing"] else ""
    return f"{alias['name']}: {serving or 'no model'}{missing}"


def _read_share(argument: str) -> tuple[str, float]:
    """Parse `MODEL` or `MODEL=SHARE`. The share is 1 by default."""
    model, is_given, text = argument.rpartition("=")
    if not is_given:
        return argument, 1.0
    with suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%"))) < math.inf:
            return model, share
    raise SetupError(f"{argument}: a share must be a number, as in {model}=90.")
