"""Reads the key file: keys, given as text, as a hash or as a variable, and teams."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from aviary.config.base import Conflict, Section
from aviary.config.document import MAX_BYTES, Document, parse_document
from aviary.config.schema import Name
from aviary.config.service import ApiKey, KeyFile, KeyLimits, Team, digest_key
from aviary.config.validate import restore_text, validate
from aviary.errors import SetupError
from aviary.files import read_text

_COMMENT = re.compile(r"(^|\s)#.*")
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
# What other tools would have filled in. Taken as text, it would be a key that anyone can read in git.
PLACEHOLDER = re.compile(r".*(\$\{|\$\(|\{\{).*|\$[A-Z_][A-Z0-9_]*|os\.environ/.*|%\w+%|<.*>")
_SHA256 = r"[0-9a-fA-F]{64}"
# Each finds some of the ways to write a scalar: as a word, in quotes, or as the rest of a line.
_SCALARS = (r"[^\s,\[\]{}\"']+", r'"(.*?)"', r"'(.*?)'", r"(?:key:|-) +(.*\S)", r"\$\{\w+\}")


def refuse_empty_models(entry: Any) -> Any:
    """Refuse an API key or team whose `models:` is null. Read as left out, it would allow every model."""
    if isinstance(entry, dict) and entry.get("models", ()) is None:
        raise ValueError("models is empty; list the models, or remove it to allow all")
    return entry


class KeyEntry(KeyLimits):
    key: Name | None = None
    key_sha256: Annotated[str, Field(pattern=f"^{_SHA256}$")] | None = None

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        """Refuse an entry that has both `key` and `key_sha256`."""
        if self.key and self.key_sha256:
            raise Conflict("key_sha256", "cannot be combined with key; keep one")
        return self

    def with_digest(self, digest: bytes) -> ApiKey:
        """Return the ApiKey that has this entry's limits and `digest`, without the key's text."""
        return ApiKey(digest=digest, **self.model_dump(exclude={"key", "key_sha256"}, exclude_unset=True))


def _read_entry(entry: Any) -> Any:
    """Wrap a bare string as {"key": ...}, and refuse an entry whose `team` or `models` is null."""
    if isinstance(entry, dict) and entry.get("team", "") is None:  # The key would escape its team's limits.
        raise ValueError("team is empty; name the team, or remove it")
    return {"key": entry} if isinstance(entry, str) else refuse_empty_models(entry)


class _Entries(Section):
    keys: tuple[Annotated[KeyEntry, BeforeValidator(_read_entry)], ...] = ()
    teams: tuple[Annotated[Team, BeforeValidator(refuse_empty_models)], ...] = ()


def read_key_file(path: Path) -> KeyFile:
    """Read the key file at a service's start, when it must have at least one key."""
    content = parse_key_file(read_text(path, MAX_BYTES), path, {})
    if not content.keys:
        raise SetupError(f"{path}:1: it has no keys; list them under `keys:`")
    return content


def key_file_settings(path: Path | None) -> dict[str, Any]:
    """Read a key file, and return its path and content as ServiceConfig fields. Empty if `path` is None."""
    return {"key_file": path.absolute(), "key_file_content": read_key_file(path)} if path else {}


def parse_key_file(text: str, path: Path, variables: Mapping[str, bytes]) -> KeyFile:
    """Parse and validate a key file's text, and return its teams and its keys, as digests.

    `variables` has the digests of keys in environment variables that this process may lack. Text with only
    comments gives no keys.
    """
    if not _COMMENT.sub("", text).strip():
        return KeyFile(variables=dict(variables))
    document = parse_document(text, str(path), is_secret=True)
    document.refuse_repeats()
    for scalar in list(document.spellings):
        if scalar[:-1] == ("keys",):  # A key of digits is text.
            restore_text(document, scalar)
    entries, known = validate(document, _Entries), dict(variables)
    keys: dict[bytes, ApiKey] = {}
    for index, entry in enumerate(entries.keys):
        place = document.place(("keys", index))
        if (digest := _digest_of(entry, known, place)) in keys:
            raise SetupError(f"{place}: this key is already listed; keep one")
        keys[digest] = entry.with_digest(digest)
    _refuse_repeated_teams(entries.teams, document)
    return KeyFile(keys=tuple(keys.values()), teams=entries.teams, variables=known)


def without_removed_keys(earlier: KeyFile, text: str) -> KeyFile:
    """Return `earlier` without the keys that no longer appear in the key file's new `text`.

    The text need not parse, so a key is revoked even by an edit that breaks the file. None is added.
    """
    text = _COMMENT.sub("", text)
    scalars = {scalar.strip() for pattern in _SCALARS for scalar in re.findall(pattern, text)}
    present = {digest_key(scalar.encode()) for scalar in scalars}
    present |= {bytes.fromhex(scalar) for scalar in scalars if re.fullmatch(_SHA256, scalar)}
    present |= {digest for name, digest in earlier.variables.items() if f"${{{name}}}" in scalars}
    return earlier.model_copy(update={"keys": tuple(key for key in earlier.keys if key.digest in present)})


def _digest_of(entry: KeyEntry, variables: dict[str, bytes], place: str) -> bytes:
    """Return the SHA-256 of an entry's key, which is given as text, as a hash or as ${VARIABLE}.

    A variable's digest is kept in `variables`. Raise SetupError, citing `place`, for a missing key, an unset
    variable or a placeholder.
    """
    if entry.key_sha256:
        return bytes.fromhex(entry.key_sha256)
    if not entry.key:
        raise SetupError(f"{place}: this entry has no key; give it `key` or `key_sha256`")
    if found := _VARIABLE.fullmatch(entry.key):
        if value := os.environ.get(found[1], "").strip():
            variables.setdefault(found[1], digest_key(value.encode()))
        if found[1] not in variables:
            raise SetupError(f"{place}: the variable {found[1]} is not set for the service, or is empty")
        return variables[found[1]]
    if PLACEHOLDER.fullmatch(entry.key):
        raise SetupError(
            f'{place}: this key looks like a placeholder; write the key, or just "${{VARIABLE}}"'
        )
    return digest_key(entry.key.encode())


def _refuse_repeated_teams(teams: tuple[Team, ...], document: Document) -> None:
    names: set[str] = set()
    for index, team in enumerate(teams):
        if team.name in names:
            raise SetupError(f"{document.place(('teams', index))}: this team is already listed; keep one")
        names.add(team.name)
