"""Reads an Ollama Modelfile, or a model in Ollama's store, as a model file of ours."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from aviary.config.dialects.go_template import as_prompt_format, lists_messages
from aviary.config.dialects.ollama_options import IDLE_OPTIONS, ollama_option_name, sort_options
from aviary.config.dialects.ollama_store import Instruction, find_manifest, read_manifest
from aviary.config.dialects.translation import Change, Translated
from aviary.config.document import Document, KeyPath
from aviary.errors import SetupError

_COMMANDS = "FROM|PARAMETER|TEMPLATE|SYSTEM|ADAPTER|LICENSE|MESSAGE|RENDERER|PARSER|REQUIRES|DRAFT"
_BEGINNING = re.compile(rf"(?:\s|#.*\n)*+(?:{_COMMANDS})[^\S\n]", re.IGNORECASE)
_SKIPPED = re.compile(r"(?:\s|#.*)*+")
_INSTRUCTION = re.compile(
    rf"(?P<command>(?:PARAMETER|MESSAGE)[^\S\n]+\w+|{_COMMANDS})[^\S\n]+"
    r'(?:"""(?P<long>(?s:.*?))"""|"(?!"")(?P<quoted>(?s:.*?))"|(?!")(?P<plain>.*\S))[^\S\n]*$',
    re.IGNORECASE | re.MULTILINE,
)
_HUB_NAME = re.compile(
    r"(?:https://)?(?:hf\.co|huggingface\.co)/(?P<repository>[^/:]+/[^/:]+)(?::(?P<tag>.+))?"
)
_DROPPED = {
    "LICENSE": "it is only shown",
    "REQUIRES": "it names a release of Ollama",
    **dict.fromkeys(("RENDERER", "PARSER"), "the checkpoint's own chat template is used"),
    "PROJECTOR": "a GGUF model cannot see images here",
    "DRAFT": "it changes no answer; see `speculation`",
}
_GENERATION = ("engine_config", "generation")


def is_modelfile(path: Path, text: str) -> bool:
    """Return whether a file is an Ollama Modelfile, by its name or its first instruction."""
    is_named = "modelfile" in path.name.lower().split(".") and path.suffix not in (".yaml", ".yml", ".json")
    return is_named or bool(_BEGINNING.match(text))


def read_modelfile(path: Path, text: str) -> Translated:
    """Translate a Modelfile. The model is named after the file (owl.Modelfile), or else its folder."""
    name = re.sub(r"(?i)[._-]?modelfile[._-]?|\.txt$", "", path.name) or path.absolute().parent.name
    return _Model(name or "model", str(path), path.parent).translate(_parse(text, str(path)))


def read_stored_model(name: str, manifest: Path) -> Translated:
    """Translate a model in Ollama's store, given its manifest."""
    return _Model(name.removesuffix(":latest"), name, manifest.parent).translate(read_manifest(manifest))


def hub_id_of(name: str) -> str | None:
    """Return the Hub id for a name such as hf.co/OWNER/REPO:Q8_0, or None for a name of another form.

    With no tag the quantization is Q4_K_M, as in Ollama.
    """
    if not (found := _HUB_NAME.fullmatch(name)):
        return None
    return f"{found['repository']}:{'Q4_K_M' if found['tag'] in (None, 'latest') else found['tag']}"


def _parse(text: str, origin: str) -> list[Instruction]:
    """Split a Modelfile into instructions. `origin` names the file in errors."""
    text, instructions, at, line = re.sub(r"\r\n?", "\n", text), [], 0, 1
    while (skipped := _SKIPPED.match(text, at)) and skipped.end() < len(text):
        line += skipped[0].count("\n")
        if not (found := _INSTRUCTION.match(text, skipped.end())):
            commands = _COMMANDS.replace("|", ", ")
            raise SetupError(
                f"{origin}:{line}: expected one of {commands}, and a value with its quotes closed"
            )
        command, *argument = found["command"].split()
        value = next(each for each in found.group("long", "quoted", "plain") if each is not None)
        instructions.append(Instruction(command.upper(), "".join(argument).lower(), value, line))
        at, line = found.end(), line + found[0].count("\n")
    return instructions


def _as_number(value: Any) -> Any:
    """Parse text as an int or a float if possible, and otherwise return the value as it is."""
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value


class _Model:
    """Builds one model file from Ollama's instructions."""

    def __init__(self, name: str, origin: str, folder: Path) -> None:
        """Start translating the Ollama model `name`. Errors cite `origin`, and paths start at `folder`."""
        self._name, self._folder = name, folder
        self._document = Document(origin, is_secret=False, data={}, lines={(): 1})
        self._changes: list[Change] = []

    def translate(self, own: list[Instruction]) -> Translated:
        """Convert Modelfile instructions, with those inherited through FROM, to an Aviary model config."""
        if not (sources := [instruction for instruction in own if instruction.command == "FROM"]):
            raise SetupError(f"{self._document.name}: a Modelfile needs a FROM line")
        own = [instruction for instruction in own if instruction.command != "FROM"]
        # A Modelfile's lines replace those of the stored model that it is from.
        replaced = {(instruction.command, instruction.argument) for instruction in own}
        inherited = [
            instruction for instruction in self._read_source(sources[0]) if instruction[:2] not in replaced
        ]
        instructions = [
            *inherited,
            *own,
            *(instruction._replace(command="PROJECTOR") for instruction in sources[1:]),
        ]
        self._document.data["engine_config"]["model_id"] = self._name
        self._read_parameters(
            [instruction for instruction in instructions if instruction.command == "PARAMETER"]
        )
        for instruction in instructions:
            if instruction.command != "PARAMETER":
                self._read(instruction)
        return Translated(self._document, tuple(self._changes))

    def _read_source(self, source: Instruction) -> list[Instruction]:
        """Set the weights from a FROM line, and return the instructions inherited from it.

        Only a model in Ollama's store has any. Raise SetupError if the weights cannot be found.
        """
        path, inherited = self._folder / Path(source.value).expanduser(), []
        if path.exists():
            weights = str(path.absolute())
        elif manifest := find_manifest(source.value):
            stored, *inherited = (each._replace(line=source.line) for each in read_manifest(manifest))
            weights = stored.value
        elif not (weights := hub_id_of(source.value) or ""):
            raise self._refusal(
                source,
                f"{source.value!r} is no file here, and is not in Ollama's store. Run `ollama pull` first, "
                "set OLLAMA_MODELS, or name a file on the Hub as hf.co/OWNER/REPO:Q4_K_M",
            )
        self._put(("engine_config", "hf_model_id"), weights, source)
        return inherited

    def _read(self, instruction: Instruction) -> None:
        """Translate one instruction other than FROM and PARAMETER, or drop or refuse it."""
        match instruction.command:
            case "SYSTEM":
                self._put((*_GENERATION, "default_system_message"), instruction.value, instruction)
            case "TEMPLATE":
                self._read_template(instruction)
            case "ADAPTER":
                self._read_adapter(instruction)
            case "MESSAGE":
                raise self._refusal(
                    instruction, "is not supported; put the examples in SYSTEM, or in requests"
                )
            case command:
                self._changes.append(Change(command, f"is dropped: {_DROPPED[command]}"))

    def _read_template(self, template: Instruction) -> None:
        """Convert TEMPLATE to a `prompt_format`, drop it for the checkpoint's own, or refuse it."""
        if lists_messages(template.value) or re.fullmatch(r"\s*\{\{\s*\.Prompt\s*\}\}\s*", template.value):
            self._changes.append(Change("TEMPLATE", "is dropped: the checkpoint's own chat template is used"))
        elif layout := as_prompt_format(template.value):
            self._put((*_GENERATION, "prompt_format"), layout, template)
        else:
            raise self._refusal(
                template, "is too intricate to translate. Remove it to use the checkpoint's own chat template"
            )

    def _read_adapter(self, adapter: Instruction) -> None:
        """Add ADAPTER's PEFT folder as a LoRA adapter with the model's name. The base becomes NAME-base."""
        folder = self._folder / Path(adapter.value).expanduser()
        folder = folder.parent if folder.suffix == ".safetensors" else folder
        if not (folder / "adapter_config.json").is_file():
            raise self._refusal(
                adapter, "must be a PEFT adapter's folder; adapters in GGUF are not supported"
            )
        served = {"model_id": self._name, "hf_model_id": str(folder.absolute())}
        self._put(("engine_config", "lora_adapters"), [served], adapter)
        self._document.data["engine_config"]["model_id"] = f"{self._name}-base"

    def _read_parameters(self, parameters: list[Instruction]) -> None:
        """Translate PARAMETER lines to sampling defaults, stop sequences and the context length."""
        last = {parameter.argument: parameter for parameter in parameters}
        sampling, refused, others = sort_options(
            {name: _as_number(parameter.value) for name, parameter in last.items()}
        )
        if refused:
            raise self._refusal(last[refused[0]], "is not supported; use top_p or min_p")
        for ours, value in sampling.items():
            source = last.get(ollama_option_name(ours)) or last["repeat_last_n"]
            self._put((*_GENERATION, "generate_kwargs", ours), value, source)
        if stops := [parameter.value for parameter in parameters if parameter.argument == "stop"]:
            self._put((*_GENERATION, "stopping_sequences"), stops, last["stop"])
        for name in others:
            if name == "num_ctx":
                context = ("engine_config", "scheduler", "policy", "max_total_tokens")
                self._put(context, last[name].value, last[name])
            elif name in IDLE_OPTIONS:
                self._changes.append(Change(f"PARAMETER {name}", "is dropped: it has no effect here"))
            else:
                raise self._refusal(last[name], "is not one of Ollama's parameters")

    def _put(self, keys: KeyPath, value: Any, source: Instruction) -> None:
        """Set the value at `keys` in the model file, and record that it came from `source`."""
        section = self._document.data
        for key in keys[:-1]:
            section = section.setdefault(key, {})
        section[keys[-1]] = value
        self._document.origins[keys], self._document.lines[source.title,] = (source.title,), source.line
        self._changes.append(Change(source.title, f"is now {'.'.join(map(str, keys))}"))

    def _refusal(self, instruction: Instruction, problem: str) -> SetupError:
        """Return the error for an instruction, with its file and line."""
        return SetupError(f"{self._document.name}:{instruction.line}: {instruction.title}: {problem}")
