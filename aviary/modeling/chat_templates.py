# ruff: noqa: RUF001
"""Chat templates for checkpoints whose publishers give the prompt format as Python, and not as Jinja."""

_TEXT_OF = """
{%- macro text_of(message) -%}
  {%- if message.content is string %}{{ message.content }}
  {%- else %}{{ (message.content or []) | map(attribute='text') | join('\\n\\n') }}{% endif -%}
{%- endmacro -%}
{%- set last = namespace(user=-1, first_user=-1) -%}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {%- set last.user = loop.index0 -%}
    {%- if last.first_user < 0 %}{% set last.first_user = loop.index0 %}{% endif -%}
  {%- endif -%}
{%- endfor -%}
"""

_MISTRAL = """
{{- bos_token -}}
{%- for message in messages -%}
  {%- if message.role == 'system' and version >= 7 -%}
    [SYSTEM_PROMPT]{{ text_of(message) }}[/SYSTEM_PROMPT]
  {%- elif message.role == 'user' -%}
    {%- if tools and loop.index0 == (last.first_user if version >= 13 else last.user) -%}
      [AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]
    {%- endif -%}
    [INST]
    {%- if version < 7 and loop.index0 == last.user -%}
      {%- for each in messages if each.role == 'system' %}{{ text_of(each) + '\\n\\n' }}{% endfor -%}
    {%- endif -%}
    {{ text_of(message) }}[/INST]
  {%- elif message.role == 'assistant' -%}
    {{- text_of(message) -}}
    {%- for call in message.tool_calls or [] -%}
      {%- if version >= 11 -%}
        [TOOL_CALLS]{{ call.function.name }}
        {%- if version < 13 %}[CALL_ID]{{ call.id }}{% endif -%}
        [ARGS]{{ call.function.arguments | tojson }}
      {%- else -%}
        {{- '[TOOL_CALLS][' if loop.first else ', ' -}}
        {{- {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} | tojson -}}
        {{- ']' if loop.last -}}
      {%- endif -%}
    {%- endfor -%}
    {{- eos_token -}}
  {%- elif message.role == 'tool' -%}
    [TOOL_RESULTS]
    {%- if version >= 13 %}{{ text_of(message) }}
    {%- elif version >= 7 %}{{ message.tool_call_id }}[TOOL_CONTENT]{{ text_of(message) }}
    {%- else %}{{ {'content': text_of(message), 'call_id': message.tool_call_id} | tojson }}{% endif -%}
    [/TOOL_RESULTS]
  {%- endif -%}
  {%- set ids = (message.tool_calls or []) | map(attribute='id') | list -%}
  {%- if version < 13 and ids | map('length') | reject('eq', 9) | list -%}
    {{- raise_exception('Tool call IDs should be alphanumeric strings with length 9.') -}}
  {%- endif -%}
{%- endfor -%}
"""
_MISTRAL_VERSIONS = {"v3": 3, "v7": 7, "v11": 11, "v13": 13}

# The words about tools are those that DeepSeek trained the model on, from its encoding_dsv32.py (MIT).
_DEEPSEEK_TOOLS = """## Tools
You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your \
reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>
String and scalar parameters should be specified as is without any escaping or quotes, while lists and \
objects should use JSON format. The "string" attribute should be set to "true" for string type parameters \
and "false" for other types (numbers, booleans, arrays, objects).
If the thinking_mode is enabled, then after function results you should strongly consider outputting a \
thinking block. Here is an example:
<｜DSML｜function_calls>
...
</｜DSML｜function_calls>
<function_results>
...
</function_results>
<think>...thinking about results</think>
Here are the functions available in JSONSchema format:
"""
_DEEPSEEK = """
{%- set thinks = thinking or enable_thinking -%}
{{- '<｜begin▁of▁sentence｜>' -}}
{%- for message in messages if message.role == 'system' %}{{ text_of(message) }}{% endfor -%}
{%- if tools -%}
  {{- '\\n\\n' }}{% raw %}ABOUT_TOOLS{% endraw %}<functions>
  {%- for tool in tools %}{{ '\\n' + tool.function | tojson }}{% endfor -%}
  {{- '\\n</functions>\\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- set opening = '<think>' if thinks and loop.index0 >= last.user else '</think>' -%}
  {%- if message.role == 'user' -%}
    <｜User｜>{{ text_of(message) }}<｜Assistant｜>{{ opening }}
  {%- elif message.role == 'assistant' -%}
    {%- if opening == '<think>' %}{{ message.reasoning_content or '' }}</think>{% endif -%}
    {{- text_of(message) -}}
    {%- for call in message.tool_calls or [] -%}
      {{- '\\n\\n<｜DSML｜function_calls>' if loop.first -}}
      {{- '\\n<｜DSML｜invoke name="' + call.function.name + '">\\n' -}}
      {%- for key, value in call.function.arguments.items() -%}
        {{- '\\n' if not loop.first -}}
        <｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
        {{- value if value is string else value | tojson }}</｜DSML｜parameter>
      {%- endfor -%}
      {{- '\\n</｜DSML｜invoke>' -}}
      {{- '\\n</｜DSML｜function_calls>' if loop.last -}}
    {%- endfor -%}
    <｜end▁of▁sentence｜>
  {%- elif message.role == 'tool' -%}
    {{- '\\n\\n<function_results>' if loop.first or loop.previtem.role != 'tool' -}}
    {{- '\\n<result>' + text_of(message) }}</result>
    {{- '\\n</function_results>\\n\\n' + opening if loop.last or loop.nextitem.role != 'tool' -}}
  {%- endif -%}
{%- endfor -%}
"""

BY_MODEL_TYPE = {"deepseek_v32": _TEXT_OF + _DEEPSEEK.replace("ABOUT_TOOLS", _DEEPSEEK_TOOLS)}


def mistral_template(version: str) -> str | None:
    """Return Mistral's Jinja chat template for a tekken.json version such as "v7", or None if unknown."""
    if version not in _MISTRAL_VERSIONS:
        return None
    return f"{{%- set version = {_MISTRAL_VERSIONS[version]} -%}}{_TEXT_OF}{_MISTRAL}"
