"""Reads LiteLLM's config.yaml as remote models: one for each entry of its `model_list`."""

import os
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from hashlib import sha256
from typing import Any, NamedTuple

from aviary.config.base import Amount, Count, PositiveCount
from aviary.config.dialects.litellm_providers import PROVIDERS, Provider, split_model
from aviary.config.dialects.litellm_settings import ENVIRONMENT, Findings, Settings
from aviary.config.dialects.translation import Translated
from aviary.config.document import Document, KeyPath
from aviary.config.schema import MAX_FALLBACKS

_REMOTE = "engine_config.remote"
# Our key for each of LiteLLM's. They may be set in an entry, or as defaults in `router_settings`.
_TUNING = {
    **dict.fromkeys(("timeout", "request_timeout"), f"{_REMOTE}.timeout_s"),
    **dict.fromkeys(("num_retries", "max_retries"), f"{_REMOTE}.retries"),
    "stream_timeout": f"{_REMOTE}.stream_timeout_s",
    "drop_params": f"{_REMOTE}.drop_params",
    "allowed_fails": f"{_REMOTE}.allowed_failures",
    "cooldown_time": f"{_REMOTE}.rest_s",
    **dict.fromkeys(
        ("max_parallel_requests", "default_max_parallel_requests"), "deployment_config.max_ongoing_requests"
    ),
}
_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
_PARAMETERS = {
    **{name: f"engine_config.generation.generate_kwargs.{name}" for name in _SAMPLING},
    **{name: f"{_REMOTE}.extra_body.{name}" for name in ("reasoning_effort", "thinking", "service_tier")},
    "max_completion_tokens": "engine_config.generation.generate_kwargs.max_tokens",
    "stop": "engine_config.generation.stopping_sequences",
    "organization": f"{_REMOTE}.headers.openai-organization",
}
_LIMITS = {"rpm": f"{_REMOTE}.requests_per_minute", "tpm": f"{_REMOTE}.tokens_per_minute"}
_PRICES = {
    "input_cost_per_token": "price.input",
    "output_cost_per_token": "price.output",
    "cache_read_input_token_cost": "price.cached_input",
    "cache_creation_input_token_cost": "price.cache_write",
}
_TASKS = {"chat": "generate", "completion": "generate", "embedding": "embed"}
_MEANINGFUL_INFO = re.compile(r"\w*cost\w*|access_groups|team_id")  # The rest of `model_info` only describes.
_NO_KEYS = ("", "none", "empty")
_IN_RESERVE = 1e-6  # A share so small that its deployment answers only when the others fail.


class LiteLLMFile(NamedTuple):
    models: list[Translated]
    master_key: str | None
    keys: dict[str, str]  # The upstream keys that the file spells out, by the variables that stand for them.


@dataclass
class _Entry:
    """An entry of `model_list`, while it is being translated to a model file."""

    source: Settings
    name: str
    own_id: str | None = None
    weights: dict[str, float] = field(default_factory=dict)  # `weight`, `rpm` and `tpm`, where it has them.
    order: int | None = None
    values: dict[str, Any] = field(default_factory=dict)  # By our dotted keys.
    origins: dict[str, KeyPath] = field(default_factory=dict)

    def move(self, section: Settings, name: str, ours: str, kind: Any = Any) -> Any:
        """Take a key from a LiteLLM section, store it under our dotted key `ours`, and record the change.

        Return its value, validated as `kind`, or None if it is absent or invalid.
        """
        if (value := section.take(name, kind)) is not None:
            self.values[ours], self.origins[ours] = value, (*section.keys, name)
            section.note(name, f"is now {ours}")
        return value

    def as_document(self, original: Document) -> Document:
        """Build a model file from the translated values. Its errors point to the lines of `original`."""
        document = Document(original.name, is_secret=False, data={}, lines=original.lines)
        document.origins = {
            (top,): self.source.keys for top in ("engine_config", "aliases", "fallbacks", "price")
        }
        for key, value in self.values.items():
            *sections, name = keys = tuple(key.split(".", 3 + key.startswith("engine_config.generation")))
            section = document.data
            for parent in sections:
                section = section.setdefault(parent, {})
            section[name] = value
            document.origins[keys] = self.origins.get(key, self.source.keys)
        return document


def is_litellm(document: Document) -> bool:
    return isinstance(document.data, dict) and "model_list" in document.data


def read_litellm(document: Document) -> LiteLLMFile:
    """Translate a LiteLLM config to model files, and return them with its master key and upstream keys.

    Raise one SetupError that lists the unsupported providers and settings.
    """
    top = Settings(findings := Findings(document), (), document.data)
    own = top.section("environment_variables")
    findings.variables = ChainMap({name: own.take(name, str) or "" for name in list(own.left)}, os.environ)
    for repeat in document.repeats:
        top.note(".".join(map(str, repeat.keys)), f"is also on line {repeat.first_line}; the last counts")
    general, shared = (
        top.section("general_settings"),
        [top.section("litellm_settings"), top.section("router_settings")],
    )
    defaults = _Entry(top, "")
    for section in shared:
        for name, ours in _TUNING.items():
            defaults.move(section, name, ours)
    keys, credentials = dict[str, str](), _read_credentials(top)
    entries = [_read_entry(each, defaults, credentials, keys) for each in _list_of(top, "model_list")]
    groups: defaultdict[str, list[_Entry]] = defaultdict(list)
    for entry in entries:
        groups[entry.name].append(entry)
    _name_deployments(groups, _read_group_aliases(shared[1], groups))
    _add_fallbacks(groups, shared)
    if master_key := general.take("master_key", str):
        general.note("master_key", "is an API key under `aviary run`. The admin routes have AVIARY_ADMIN_KEY")
    if not entries and not findings.mistakes:
        top.refuse("model_list", "is empty, so there is nothing to serve")
    for section in (general, *shared, top):
        section.finish()
    findings.raise_mistakes()
    entries[0].source.changes += top.changes
    models = [Translated(entry.as_document(document), tuple(entry.source.changes)) for entry in entries]
    return LiteLLMFile(models, master_key, keys)


def _list_of(top: Settings, name: str) -> Iterator[Settings]:
    """Consume a LiteLLM config's top-level list `name`, and yield a reader for each item's keys."""
    for index, given in enumerate(top.take(name, list[Any]) or ()):
        yield Settings(top.findings, (name, index), given)


def _read_credentials(top: Settings) -> dict[str, dict[str, Any]]:
    """Return the values of each entry of `credential_list`, by its name."""
    return {
        credential.take("credential_name", str): credential.section("credential_values").left
        for credential in _list_of(top, "credential_list")
    }


def _read_entry(
    source: Settings, defaults: _Entry, credentials: dict[str, dict[str, Any]], keys: dict[str, str]
) -> _Entry:
    """Translate one entry of `model_list`, starting from `defaults`.

    Upstream API keys that the file spells out are added to `keys`, by their variables' names.
    """
    name = source.take("model_name", str) or source.refuse("model_name", "this key is required") or ""
    if "*" in name:
        source.refuse("model_name", "wildcards are not supported; list each model that callers may use")
    entry = _Entry(source, name, values=dict(defaults.values), origins=dict(defaults.origins))
    parameters, info = source.section("litellm_params"), source.section("model_info")
    if credential := parameters.take("litellm_credential_name", str):
        if credential not in credentials:
            parameters.refuse("litellm_credential_name", "credential_list has no such name")
        parameters.left = credentials.get(credential, {}) | parameters.left
    _read_upstream(entry, parameters, keys)
    for section in (source, parameters):
        entry.weights |= {
            name: rate
            for name, ours in _LIMITS.items()
            if (rate := entry.move(section, name, ours, PositiveCount))
        }
    for theirs, ours in (_TUNING | _PARAMETERS).items():
        entry.move(parameters, theirs, ours)
    for theirs, ours in {
        "extra_body": "extra_body",
        "extra_headers": "headers",
        "headers": "headers",
    }.items():
        inner = parameters.section(theirs)
        for inner_key in list(inner.left):
            entry.move(inner, inner_key, f"{_REMOTE}.{ours}.{inner_key}", str if ours == "headers" else Any)
    if (weight := parameters.take("weight", Amount)) is not None:
        entry.weights["weight"] = weight
    entry.order = parameters.take("order", Count)
    _read_prices(entry, [info, parameters])
    _read_info(entry, info)
    for section in (parameters, info, source):
        section.finish()
    return entry


def _read_upstream(entry: _Entry, parameters: Settings, keys: dict[str, str]) -> None:
    """Set the entry's remote model name, protocol, URL and API key variable from `litellm_params`."""
    model = parameters.take("model", str) or parameters.refuse("model", "this key is required")
    name, own_name = split_model(model or "", parameters.take("custom_llm_provider", str))
    if not (provider := PROVIDERS.get(name)):
        lacking = f"the provider {name!r} is not supported" if name else "must be PROVIDER/MODEL"
        if model:
            advice = "For a server with OpenAI's protocol, write openai/MODEL and its api_base"
            parameters.refuse(
                "model", f"{lacking}. {advice}. The providers are {', '.join(sorted(PROVIDERS))}"
            )
        return parameters.left.clear()  # Errors about the other parameters would only repeat this one.
    if name == "fireworks_ai" and not own_name.startswith("accounts/"):
        own_name = f"accounts/fireworks/models/{own_name}"
    entry.values |= {f"{_REMOTE}.model": own_name, f"{_REMOTE}.protocol": provider.protocol}
    variables, prefix = parameters.findings.variables, provider.variable_prefix
    is_in_file = bool({"api_base", "base_url"} & parameters.left.keys())
    in_file = entry.move(parameters, "api_base", f"{_REMOTE}.url", str) or parameters.take("base_url", str)
    url = (
        in_file or variables.get(f"{prefix}_BASE_URL") or variables.get(f"{prefix}_API_BASE") or provider.url
    )
    if not (url or is_in_file):
        parameters.refuse("api_base", f"this key is required for {name}")
    entry.values[f"{_REMOTE}.url"] = url = provider.base_url(url)
    # A provider's usual key must not go to another server that merely speaks its protocol.
    is_elsewhere = is_in_file and provider.is_hosted and url != provider.url
    if variable := _read_key(entry, parameters, None if is_elsewhere else provider, keys):
        entry.values[f"{_REMOTE}.api_key_env"] = variable
        entry.origins[f"{_REMOTE}.api_key_env"] = (*parameters.keys, "api_key")
    return None


def _read_key(
    entry: _Entry, parameters: Settings, usual: Provider | None, keys: dict[str, str]
) -> str | None:
    """Return the name of the variable that holds the upstream's API key, or None if no key is sent.

    If the entry has no key, the `usual` provider's variable applies. A key written in the file is added to
    `keys` under a generated variable, so that it is never stored.
    """
    variables, written = parameters.findings.variables, parameters.take_as_written("api_key")
    if written is None:
        variable = f"{usual.variable_prefix}_API_KEY" if usual else ""
        if not usual or not (usual.is_hosted or variables.get(variable)):
            return None
    elif written.startswith(ENVIRONMENT):
        variable = written.removeprefix(ENVIRONMENT).strip()
    elif written.lower() in _NO_KEYS:
        return None
    else:
        place = f"{entry.name} {entry.values[f'{_REMOTE}.url']} {parameters.keys[1]}"
        keys[variable := f"LITELLM_KEY_{sha256(place.encode()).hexdigest()[:8].upper()}"] = written
        parameters.note("api_key", "is not kept, so each start needs this file; os.environ/NAME is kept")
        return variable
    if variables.get(variable) != os.environ.get(variable):  # From `environment_variables`.
        keys[variable] = variables[variable]
    return variable


def _read_prices(entry: _Entry, sections: list[Settings]) -> None:
    """Convert LiteLLM's costs per token to the entry's prices per million tokens."""
    for section in sections:
        for name, ours in _PRICES.items():
            if (per_token := entry.move(section, name, ours, Decimal)) is not None:
                entry.values[ours] = round(per_token * 10**6, 6) if per_token < 10**6 else per_token
    if any(key.startswith("price.") for key in entry.values):
        entry.values.setdefault("price.input", 0)
    else:
        sections[-1].note("input_cost_per_token", "is not given, so the model's tokens cost nothing")


def _read_info(entry: _Entry, info: Settings) -> None:
    """Translate `model_info`'s id, mode, description and context length, and drop what only describes."""
    entry.own_id = info.take("id", str)
    if mode := info.take("mode", str):
        if mode not in _TASKS:
            info.refuse("mode", f"{mode!r} is not supported, only {', '.join(_TASKS)}")
        entry.values["engine_config.task"] = _TASKS.get(mode)
    elif "embed" in entry.values.get(f"{_REMOTE}.model", ""):
        entry.values["engine_config.task"] = "embed"
    entry.move(info, "description", "engine_config.model_description", str)
    entry.move(info, "max_input_tokens", "engine_config.scheduler.policy.max_total_tokens")
    for name in [name for name in info.left if not _MEANINGFUL_INFO.fullmatch(name)]:
        del info.left[name]
        info.note(name, "is dropped: it only describes the model")


def _read_group_aliases(router: Settings, groups: dict[str, list[_Entry]]) -> dict[str, str]:
    """Return `model_group_alias` as each alias's model name. Record an error for an unlisted model."""
    section, aliases = router.section("model_group_alias"), {}
    for alias, given in list(section.left.items()):
        aliases[alias] = target = str(given.get("model") if isinstance(given, dict) else given)
        if target not in groups:
            section.refuse(alias, f"model_list has no {target!r}")
    return aliases


def _name_deployments(groups: dict[str, list[_Entry]], aliases: dict[str, str]) -> None:
    """Set each entry's model id and weighted aliases.

    A name with several deployments becomes an alias over their own ids, or else NAME/1, NAME/2, etc. Their
    shares follow `weight`, `rpm` or `tpm`, and those with a later `order` get almost none.
    """
    for name, entries in groups.items():
        basis = next(
            (each for each in ("weight", "rpm", "tpm") if any(each in e.weights for e in entries)), ""
        )
        orders = sorted({entry.order for entry in entries}, key=lambda order: (order is None, order))
        names = [name] * (len(entries) > 1) + [alias for alias, target in aliases.items() if target == name]
        for number, entry in enumerate(entries, 1):
            own_id = (entry.own_id or f"{name}/{number}") if len(entries) > 1 else name
            weight = entry.weights.get(basis, 1 if basis in ("", "weight") else 0) or _IN_RESERVE
            share = weight * _IN_RESERVE ** min(orders.index(entry.order), 10)
            entry.values |= {"engine_config.model_id": own_id, "aliases": dict.fromkeys(names, share)}


def _add_fallbacks(groups: dict[str, list[_Entry]], sections: list[Settings]) -> None:
    """Set each deployment's fallbacks: its sibling deployments, then the listed ones, transitively."""
    listed: dict[str, list[str]] = {}
    for section in sections:
        rules = {"default_fallbacks": [{"*": section.take("default_fallbacks", list[str]) or []}]}
        rules["fallbacks"] = section.take("fallbacks", list[dict[str, list[str]]]) or []
        pairs = [(key, *pair) for key in rules for rule in rules[key] for pair in rule.items()]
        for key, name, others in pairs:
            if unknown := [each for each in (name, *others) if each not in groups and each != "*"]:
                section.refuse(key, f"model_list has no {unknown[0]!r}")
            elif others:
                listed[name] = [each for each in others if each != "*"]
    for name, entries in groups.items():
        embeds = entries[0].values.get("engine_config.task") == "embed"
        chain = [name]
        for reached in chain:  # The chain grows during the loop.
            others = listed.get(reached, [] if embeds else listed.get("*", []))
            chain += [other for other in dict.fromkeys(others) if other not in chain]
        for entry in entries:
            entry.values["fallbacks"] = chain[len(entries) == 1 :][:MAX_FALLBACKS]
