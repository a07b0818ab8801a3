"""Reads the commands out of a page of the manual."""

import re
import shlex

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def steps(path):
    """Each shell command, and each Python block as a command. A block with no language is shell.

    A YAML block that begins with a file's name, as a comment, is saved there.
    """
    for language, text in _FENCE.findall(path.read_text()):
        if language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", text)):
            yield f"printf %s {shlex.quote(text)} > {named[1]}"
        elif language == "python":
            yield f"python -c {shlex.quote(text)}"
        elif language in ("", "sh", "bash"):
            yield from _commands(text)


def _commands(text):
    command = ""
    for line in text.splitlines():
        command += f"{line}\n"
        try:
            words = shlex.split(command, comments=True)
        except ValueError:  # A quote is still open.
            continue
        if not line.endswith(("\\", "|")):
            if words:
                yield command.strip()
            command = ""
    assert not command, f"unfinished: {command}"
