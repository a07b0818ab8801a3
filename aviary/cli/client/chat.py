"""`aviary chat`."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

import typer

from aviary.cli.client.output import Printer
from aviary.cli.console import note, printable
from aviary.client import calls
from aviary.client.endpoint import Endpoint, Json, ResponseError
from aviary.client.settings import OPENAI_PREFIX, locate
from aviary.errors import AviaryError, InvalidRequest

_QUOTES = '"""'
_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL)  # Not /etc/hosts.
_HELP = f"""\
/model [ID]     Go on with another model, or list them.
/system [TEXT]  Set the system message, or remove it.
/retry          Answer the last message again.
/clear          Forget the conversation.
/save FILE      Save its messages as JSON.
/exit           Leave, as Ctrl-D does. Ctrl-C stops an answer.
{_QUOTES}             Begins and ends a message of several lines."""


class Chat:
    """An interactive chat in the terminal, with slash commands."""

    def __init__(self, service: Endpoint, model: str | None, system: str | None, options: Json) -> None:
        """Start a terminal chat with `model`, or else with the service's only chat model or the user's pick.

        `system` is the system message, and `options` go in each request.
        """
        self._service, self._system, self._options = service, system, options
        self._interactive = sys.stdin.isatty()
        self._turns: list[Json] = []
        self._model = self._check_model(model) if model else self._choose_model()

    def run(self) -> None:
        """Read and answer messages and commands, until the input ends or the user leaves."""
        if self._interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  Importing it gives `input` editing and history.
            _print_dim(f"Chatting with {self._model}. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                line = self._read_input()
                if command := _COMMAND.fullmatch(line):
                    self._run_command(command[1], command[2] or "")
                elif line:
                    self._answer([*self._turns, {"role": "user", "content": _unquoted(line)}])
            except EOFError:
                return
            except (KeyboardInterrupt, AviaryError) as error:
                if not self._interactive:
                    raise
                if isinstance(error, AviaryError):
                    note(f"Error: {error}")
                else:
                    _print_dim("\nCtrl-D or /exit leaves.")

    def _read_input(self) -> str:
        """Read one message or command. Triple quotes enclose one of several lines."""
        text = input("\n>>> " if self._interactive else "").lstrip()
        if text.startswith(_QUOTES):
            with suppress(EOFError):
                while text.count(_QUOTES) < 2:
                    text += "\n" + input("... " if self._interactive else "")
        return text.rstrip()

    def _run_command(self, command: str, argument: str) -> None:
        """Run a slash command, given without its slash. Leaving raises EOFError."""
        match command:
            case "exit" | "quit" | "bye":
                raise EOFError
            case "help" | "?":
                note(_HELP)
            case "model" if argument:
                self._model = self._check_model(argument)
                _print_dim(f"Chatting with {self._model}.")
            case "model":
                note(
                    "\n".join(f"{'*' if each == self._model else ' '} {each}" for each in self._chat_models())
                )
            case "system":
                self._system = argument
                _print_dim(f"The system message is {'set' if argument else 'removed'}.")
            case "retry" if self._turns:
                self._answer(self._turns[:-1])
            case "retry":
                raise InvalidRequest("There is no answer to try again.")
            case "clear":
                self._turns = []
                _print_dim("The conversation is forgotten.")
            case "save":
                self._save(argument)
            case _:
                raise InvalidRequest(f"There is no command /{command}. /help lists them.")

    def _answer(self, turns: list[Json]) -> None:
        """Print the model's streamed reply to `turns`, and store them with the reply as the chat's history.

        A failure leaves the history as it was. A reply that Ctrl-C stops is kept as far as it came.
        """
        printer = Printer()
        try:
            printer.show(
                calls.stream(
                    *locate(self._model, self._service), self._with_system_message(turns), self._options
                )
            )
            if self._interactive:
                _print_dim(printer.summary())
        except KeyboardInterrupt:
            if not self._interactive:
                raise
            _print_dim("Stopped.")
            if not printer.text:
                return
        except ResponseError as error:
            if error.param == "messages" and self._turns:
                raise ResponseError(f"{error} /clear starts a new conversation.") from None
            raise
        self._turns = [*turns, {"role": "assistant", "content": printer.text}]

    def _with_system_message(self, turns: list[Json]) -> list[Json]:
        """Return the turns with the system message first, if one is set."""
        return [{"role": "system", "content": self._system}, *turns] if self._system else turns

    def _save(self, name: str) -> None:
        """Save the conversation as JSON in a new file. An existing one is never overwritten."""
        if not name:
            raise InvalidRequest("Name a file, as in /save chat.json.")
        try:
            with Path(name).expanduser().open("x") as file:
                print(json.dumps(self._with_system_message(self._turns), indent=2), file=file)
        except OSError as error:
            raise InvalidRequest(f"{name}: {error.strerror}. Name another file.") from None
        _print_dim(f"Saved in {name}.")

    def _chat_models(self) -> list[str]:
        """Return the ids of the service's models that can chat."""
        cards = calls.list_models(self._service)
        return [str(card["id"]) for card in cards if card.get("task") in ("chat", None)]

    def _check_model(self, model: str) -> str:
        """Return `model` if it is one of the service's chat models or one of OpenAI's, or else raise."""
        if model.startswith(OPENAI_PREFIX) or model in (models := self._chat_models()):
            return model
        raise InvalidRequest(f"{model!r} is not a chat model here. These are: {', '.join(models) or 'none'}.")

    def _choose_model(self) -> str:
        """Return the service's only chat model, or ask the user to pick one."""
        if len(models := self._chat_models()) == 1:
            return models[0]
        if not (models and self._interactive):
            raise InvalidRequest(
                f"Name one: `aviary chat MODEL`. The chat models are: {', '.join(models) or 'none'}."
            )
        note("\n".join(f"{number:>3}  {model}" for number, model in enumerate(models, 1)))
        numbered = {str(number): model for number, model in enumerate(models, 1)}
        while (choice := typer.prompt("Which model", default="1").strip()) not in (*numbered, *models):
            note(f"Give a number from 1 to {len(models)}.")
        return str(numbered.get(choice, choice))


def _unquoted(text: str) -> str:
    """Return a message without the triple quotes around it, if it has them."""
    return text.removeprefix(_QUOTES).removesuffix(_QUOTES).strip("\n") if text.startswith(_QUOTES) else text


def _print_dim(text: str) -> None:
    """Print a status line, dimmed, on standard error."""
    typer.secho(printable(text), dim=True, err=True)
