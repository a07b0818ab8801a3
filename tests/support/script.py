"""A model that says what a test tells it to, through the whole stack. Small models cannot drive an agent."""

import json
from pathlib import Path

from tests.support.engines import model_file
from tests.support.templates import with_template

# Reasoning, and calls with tagged arguments.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %}<key>{{ key }}</key>"
    "<value>{{ value if value is string else value | tojson }}</value>{% endfor %}</tool_call>"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    "{# <|fim_prefix|> <|fim_suffix|> <|fim_middle|> #}"
)
AFTER_A_RESULT = "<|im_start|>tool\n"


def call(name, /, **arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    written = "".join(f"<key>{key}</key><value>{value}</value>" for key, value in values.items())
    return f"<tool_call>{name}{written}</tool_call>"


class Script:
    def __init__(self, folder):
        self._path = folder / "script.json"
        self._checkpoint = with_template(folder / "scripted", TEMPLATE, context=131072)

    def model(self, name="wren", **settings):
        variables = {"PYTHONPATH": str(Path(__file__).with_name("scripted")), "SCRIPT_FILE": str(self._path)}
        return model_file(self._checkpoint, name, runtime_env={"env_vars": variables}, **settings)

    def says(self, first, *, after_result=None):
        self._path.write_text(
            json.dumps([("", first), *[(AFTER_A_RESULT, after_result)] * bool(after_result)])
        )

    @property
    def last_prompt(self):
        return self._path.with_suffix(".prompt").read_text()
