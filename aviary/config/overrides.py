"""A model's settings from the command line: Aviary's flags, vLLM's, and vLLM's config file."""

import re
from collections.abc import Mapping, Sequence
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
    r"(no|enable|disable|use)_\w+|trust_remote_code|enforce_eager|async_scheduling|language_model_only"
)
_LISTS = ("served_model_name", "api_key", "lora_modules")
_FOR_LOGS = ("uvicorn_log_level", "disable_uvicorn_access_log", "max_log_len")

Options = dict[str, Any]  # By vLLM's names.


def split_arguments(words: Sequence[str]) -> tuple[list[str], Options]:
    """Return the models, and the options among the words that Aviary's own flags have left."""
    models, options, rest = [], Options(), list(words)
    while rest:
        if not _FLAG.match(word := rest.pop(0)):
            models.append(word)
            continue
        flag, is_joined, value = word.partition("=")
        name, values = flag.lstrip("-").replace("-", "_"), [value] * bool(is_joined)
        name = _SHORT.get(name, name)
        while (
            rest
            and not _FLAG.match(rest[0])
            and not _SWITCH.fullmatch(name)
            and (name in _LISTS or not values)
        ):
            values.append(rest.pop(0))
        if name in _LISTS:
            options[name] = options.get(name, []) + values
        elif values:
            options[name] = _read_value(values[0], flag)
        else:
            options[name.removeprefix("no_")] = not name.startswith("no_")
    return models, options


def read_vllm_config(path: Path) -> Options:
    if not isinstance(data := read_document(path).data, dict):
        raise SetupError(f"{path}: must have one of vLLM's options on each line, as `max-model-len: 4096`")
    if "engine_config" in data:
        raise SetupError(f"{path}: this is a model file. Give it as --model, not --config.")
    options = {str(name).replace("-", "_"): value for name, value in data.items() if value is not None}
    return options | {
        name: [str(each) for each in _as_list(options[name])] for name in _LISTS if name in options
    }


def read_assignments(assignments: Sequence[str]) -> dict[str, Any]:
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
    """`settings` are by dotted key, and win over `options`, which win over the model's file."""
    given = document_of({_SECTION: options}, _ORIGIN)
    flags = Translation(given)
    try:
        _translate_server_options(flags, config)
        limit_running(flags, f"{_SECTION}.max_num_seqs")
        translate_workers(flags)
        translate_vllm_options(flags, _SECTION)
        for key, value in settings.items():
            given.data = _merged(
                given.data, reduce(lambda inner, name: {name: inner}, key.split(".")[::-1], value)
            )
        given.data = _merged(config.model_dump(exclude_unset=True), given.data)
        given.data["engine_config"].setdefault("hf_model_id", config.engine_config.source)
        changed = anchor_folders(validate(given, ModelConfig, OUR_KEYS), Path())
    except SetupError as error:
        raise SetupError(_as_flags(str(error))) from None
    return changed, [Change(_as_flags(key), what) for key, what in flags.changes if "dropped" in what]


def _translate_server_options(flags: Translation, config: ModelConfig) -> None:
    if names := flags.pop(f"{_SECTION}.served_model_name"):
        flags.put("engine_config.model_id", names[0])
        flags.put("aliases", config.aliases | dict.fromkeys(names[1:], 1))
    if template := flags.pop(f"{_SECTION}.chat_template"):
        text = str(template) if "{" in str(template) else read_text(Path(str(template)), MAX_BYTES)
        flags.put("engine_config.generation.chat_template", text)
    flags.move(f"{_SECTION}.default_chat_template_kwargs", "engine_config.generation.chat_template_kwargs")
    if modules := flags.pop(f"{_SECTION}.lora_modules"):
        if not all("=" in module for module in modules):
            flags.refuse(f"{_SECTION}.lora_modules", "write each as NAME=PATH")
        pairs = (module.split("=", 1) for module in modules)
        flags.put(
            "engine_config.lora_adapters", [{"model_id": name, "hf_model_id": path} for name, path in pairs]
        )
    flags.refuse_if_set(f"{_SECTION}.download_dir", "set HF_HOME to choose where weights are kept")
    for name in _FOR_LOGS:
        flags.drop(f"{_SECTION}.{name}", "Aviary writes one line for each request, with no text of its own")


def _read_value(text: str, origin: str) -> Any:
    """As in a file. A number that would lose its spelling, such as a revision, stays text."""
    if size := re.fullmatch(r"(\d+)([kK])", text):  # As vLLM reads 32k and 32K.
        return int(size[1]) * (1000 if size[2] == "k" else 1024)
    if "\n" in text or "{%" in text or text.startswith("{{") or re.fullmatch(r"0\d+|\d+e\d+", text):
        return text
    return parse_document(f"value: {text}", origin).data["value"]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _merged(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _merged(below.get(key), value) for key, value in above.items()}


def _as_flags(text: str) -> str:
    return re.sub(rf"{_SECTION}\.(\w+)", lambda found: "--" + found[1].replace("_", "-"), text)
