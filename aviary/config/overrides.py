"""A model's settings from the command line: Aviary's flags, vLLM's, and vLLM's config file."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from aviary.config.dialects.ray_options import limit_running
from aviary.config.dialects.serve_llm import translate_workers
from aviary.config.dialects.translation import Change, Translation
from aviary.config.dialects.vllm_options import OUR_KEYS, translate_vllm_options
from aviary.config.document import MAX_BYTES, document_of, parse_document, read_document
from aviary.config.loader import anchor_folders
from aviary.config.schema import ModelConfig
from aviary.config.validate import validate
from aviary.errors import SetupError
from aviary.files import read_text

_ORIGIN, _SECTION = "the command line", "engine_kwargs"
_FLAG = re.compile(r"--?[A-Za-z]")
_SHORT = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "q": "quantization",
}
_SWITCH = re.compile(
    r"(no|enable|disable|use|trust|skip)_\w+|enforce_eager|async_scheduling|language_model_only|"
    r"fully_sharded_loras|numa_bind|\w+_metrics|log_error_stack|exclude_tools_when_tool_choice_none"
)
_LISTS = ("served_model_name", "api_key", "lora_modules", "cudagraph_capture_sizes", "cuda_graph_sizes")
# Always strings, even if they look like numbers.
_TEXTS = ("model", "tokenizer", "revision", "host", "chat_template")
_FOR_LOGS = (
    *("uvicorn_log_level", "disable_uvicorn_access_log", "disable_access_log_for_endpoints", "max_log_len"),
    *("enable_log_outputs", "enable_log_deltas", "log_error_stack", "log_level", "log_config_file"),
)

Options = dict[str, Any]  # Keyed by vLLM's option names.


def split_arguments(words: Sequence[str]) -> tuple[list[str], Options]:
    """Split the arguments that Aviary's own flags did not consume into models and vLLM options."""
    models, options, rest = [], Options(), list(words)
    while rest:
        if not _FLAG.match(word := rest.pop(0)):
            models.append(word)
            continue
        flag, is_joined, value = word.partition("=")
        name, values = _name_of(flag), [value] * bool(is_joined)
        takes_value = not _SWITCH.fullmatch(name)
        while takes_value and rest and not _FLAG.match(rest[0]) and (name in _LISTS or not values):
            values.append(rest.pop(0))
        _set_option(options, flag, values if name in _LISTS else values[0] if values else True)
    return models, options


def read_vllm_config(path: Path) -> Options:
    """Read vLLM's `--config` file, treating each key as its command-line flag."""
    if not isinstance(data := read_document(path).data, dict):
        raise SetupError(f"{path}: must have one of vLLM's options on each line, as `max-model-len: 4096`")
    if "engine_config" in data:
        raise SetupError(f"{path}: this is a model file. Give it as --model, not --config.")
    options = Options()
    for key, value in data.items():
        if value is not None:
            _set_option(options, f"--{str(key).lstrip('-')}", value)
    return options


def _name_of(flag: str) -> str:
    """Return the vLLM option that a flag sets: `--hf-overrides.a` gives "hf_overrides". Expands `-tp` etc."""
    name = flag.lstrip("-").partition(".")[0].replace("-", "_")
    return _SHORT.get(name, name)


def _set_option(options: Options, flag: str, value: Any) -> None:
    """Parse a flag's value into `options`, with vLLM's lists, `--no-` flags and dotted keys."""
    name, inner_keys = _name_of(flag), flag.split(".")[1:]
    if name in _LISTS:
        options[name] = options.get(name, []) + [_as_word(item) for item in _as_list(value)]
        return
    if isinstance(value, str) and name not in _TEXTS:
        value = _read_value(value, flag)
    if isinstance(value, bool) and name.startswith("no_"):
        name, value = name.removeprefix("no_"), not value
    options[name] = _merged(options.get(name), _nested(inner_keys, value)) if inner_keys else value


def read_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `--set KEY=VALUE` arguments into a mapping by dotted key."""
    settings = {}
    for assignment in assignments:
        key, is_given, value = assignment.partition("=")
        if not is_given or not all(key.split(".")):
            raise SetupError(
                f"--set {assignment}: write a model file's key and a value, as scaling_config.num_workers=2"
            )
        settings[key] = _read_value(value, f"--set {key}")
    return settings


def override(
    config: ModelConfig, options: Options, settings: Mapping[str, Any]
) -> tuple[ModelConfig, list[Change]]:
    """Apply vLLM's command-line `options`, and then `settings` by dotted key, over a model's config.

    Return the new, validated config, and each ignored flag with the reason.
    """
    given = document_of({_SECTION: options}, _ORIGIN)
    flags = Translation(given)
    try:
        _translate_server_options(flags, config)
        limit_running(flags, f"{_SECTION}.max_num_seqs")
        translate_workers(flags)
        translate_vllm_options(flags, _SECTION)
        for key, value in settings.items():
            given.data = _merged(given.data, _nested(key.split("."), value))
        given.data = _merged(config.model_dump(exclude_unset=True), given.data)
        engine = given.data["engine_config"]  # A new id must not change which model it is.
        if isinstance(engine.get("remote"), dict):
            engine["remote"].setdefault("model", config.engine_config.checkpoint)
        else:
            engine.setdefault("hf_model_id", config.engine_config.source)
        changed = anchor_folders(validate(given, ModelConfig, OUR_KEYS), Path())
    except SetupError as error:
        raise SetupError(_as_flags(str(error))) from None
    return changed, [Change(_as_flags(key), what) for key, what in flags.changes if "dropped" in what]


def _translate_server_options(flags: Translation, config: ModelConfig) -> None:
    """Rewrite `vllm serve`'s flags for names, chat templates, adapters and logs."""
    if names := flags.pop(f"{_SECTION}.served_model_name"):
        flags.put("engine_config.model_id", names[0])
        flags.put("aliases", config.aliases | dict.fromkeys(names[1:], 1))
    if template := flags.pop(f"{_SECTION}.chat_template"):
        text = str(template) if "{" in str(template) else read_text(Path(str(template)), MAX_BYTES)
        flags.put("engine_config.generation.chat_template", text)
    flags.move(f"{_SECTION}.default_chat_template_kwargs", "engine_config.generation.chat_template_kwargs")
    if modules := flags.pop(f"{_SECTION}.lora_modules"):
        flags.put("engine_config.lora_adapters", [_read_adapter(flags, module) for module in modules])
    flags.refuse_if_set(f"{_SECTION}.download_dir", "set HF_HOME to choose where weights are kept")
    for name in _FOR_LOGS:
        flags.drop(f"{_SECTION}.{name}", "Aviary writes one line for each request, with no text of its own")


def _read_adapter(flags: Translation, module: str) -> dict[str, str]:
    """Parse one of --lora-modules (NAME=PATH, or JSON with `name` and `path`) as a `lora_adapters` entry."""
    try:
        given = json.loads(module) if module.startswith("{") else {}
        name, path = (given["name"], given["path"]) if given else module.split("=", 1)
    except (ValueError, LookupError):
        flags.refuse(f"{_SECTION}.lora_modules", "write each as NAME=PATH")
    return {"model_id": name, "hf_model_id": path}


def _read_value(text: str, origin: str) -> Any:
    """Parse a flag's value as JSON, YAML or a size such as 32k.

    Templates stay text, as does a number that would lose its spelling, such as 007.
    """
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    if size := re.fullmatch(r"(\d+)([kK])", text):  # As vLLM reads 32k and 32K.
        return int(size[1]) * (1000 if size[2] == "k" else 1024)
    if "\n" in text or "{%" in text or text.startswith("{{") or re.fullmatch(r"0\d+|\d+e\d+", text):
        return text
    return parse_document(f"value: {text}", origin).data["value"]


def _as_word(value: Any) -> str:
    """Return a value as one command-line argument. A dict becomes JSON."""
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _nested(keys: Sequence[str], value: Any) -> Any:
    """Wrap a value in one dict for each key: ["a", "b"] gives {"a": {"b": value}}."""
    return reduce(lambda inner, key: {key: inner}, reversed(keys), value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _merged(below: Any, above: Any) -> Any:
    """Merge two dicts recursively. Where they conflict, `above` wins."""
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _merged(below.get(key), value) for key, value in above.items()}


def _as_flags(text: str) -> str:
    """Rewrite each `engine_kwargs.some_name` in a message as `--some-name`."""
    return re.sub(rf"{_SECTION}\.(\w+)", lambda found: "--" + found[1].replace("_", "-"), text)
