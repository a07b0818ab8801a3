"""Real chat templates tell their own formats. What each writes for a call comes back as that call."""

import json
import re
from dataclasses import replace
from functools import cache

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from aviary.config.schema import ModelConfig, SamplingDefaults
from aviary.engine.formats.calls import common_start
from aviary.engine.inputs import segments, tokenizer
from aviary.engine.inputs.processor import InputProcessor
from aviary.engine.limits import resolve_limits
from aviary.engine.outputs.answer import Answer, join_parts
from aviary.engine.outputs.completion import Completion
from aviary.engine.request import Constraint, Conversation, Delta, Request, Thinking, Tools
from aviary.engine.sampling.grammar import GrammarCompiler
from tests.support.engines import make_engine, model_file, run
from tests.support.templates import END_OF_TURN, TEMPLATES, needs_templates, with_template

pytestmark = needs_templates

PROPERTIES = {
    "path": {"type": "string", "description": "Where."},
    "code": {"type": "string", "description": "A text that looks like a number."},
    "count": {"type": "integer", "description": "How many."},
    "force": {"type": "boolean", "description": "Whether to."},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Which."},
}
ARGUMENTS = {"code": "007", "count": 3, "force": True, "path": ' a "b" <c>\n\té {x}', "tags": ["x", "y, z"]}
SMALL = {
    "kind": {"enum": ["wren", "owl"], "type": "string", "description": "Which."},
    "note": {"type": "string", "maxLength": 4, "description": "Short."},
    "seeds": {
        "type": "array",
        "items": {"type": "integer", "minimum": 1, "maximum": 9},
        "maxItems": 2,
        "description": "Some.",
    },
}


def function(name, properties, required):
    parameters = {"type": "object", "properties": dict(sorted(properties.items())), "required": required}
    return {"name": name, "description": "A tool.", "parameters": parameters}


FUNCTIONS = (function("edit", PROPERTIES, ["path"]), function("edit_all", SMALL, ["kind"]))
TOOLS = Tools(functions=FUNCTIONS, mode="auto", allowed=("edit", "edit_all"), parallel=True)
CALLS = [("edit", ARGUMENTS), ("edit_all", {"kind": "owl"})]
USER = {"role": "user", "content": "Edit it."}
WRITES_NO_CALL = {
    *("HuggingFaceTB-SmolLM3-3B", "Kimi-K2-Instruct", "LFM2-8B-A1B", "google-gemma-2-2b-it"),
    *("fireworks-ai-llama-3-firefunction-v2", "ibm-granite-granite-3.3-2B-Instruct", "llama-cpp-deepseek-r1"),
    *("llama-cpp-rwkv-world", "microsoft-Phi-3.5-mini-instruct", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"),
}
# It cannot be rendered without these.
VARIABLES = {"fireworks-ai-llama-3-firefunction-v2": {"functions": "", "datetime": "today"}}


class Model:
    def __init__(self, folder, name):
        self.folder, self.reference = folder, AutoTokenizer.from_pretrained(folder)
        generation = {"chat_template_kwargs": VARIABLES.get(name, {})}
        self._config = ModelConfig.model_validate(model_file(folder, generation=generation))
        self.processor = InputProcessor(self._config, folder)
        self.format, self.traits, _ = self.processor.tokenizer.chat.findings

    def prepare(self, messages=(USER,), tools=TOOLS, request=None, **chat):
        request = Request(
            prompts=(Conversation(messages=tuple(messages), tools=tools, **chat),), **request or {}
        )
        return self.processor.prepare(request, resolve_limits(self._config, 8192))

    def prompt(self, *messages, **chat):
        return self.reference.decode(self.prepare(messages, **chat).jobs[0].prompt)

    def own_turn(self, calls):
        """What transformers writes for these calls, from the end of the prompt to the end of the turn."""
        listed = [{"type": "function", "function": each} for each in FUNCTIONS]
        render = lambda *turns, **more: self.reference.apply_chat_template(  # noqa: E731
            [USER, *turns], tools=listed, tokenize=False, **more
        )
        turn = assistant(calls, as_text=self.traits.arguments_as_text, ids=["abcdefgh1", "abcdefgh2"])
        whole = render(turn | {"content": None} if self.traits.null_beside_calls else turn)
        plain = render({"role": "assistant", "content": "\a"})
        starts = [common_start(whole, each) for each in (plain, render(add_generation_prompt=True))]
        start = max(starts, key=len)
        return END_OF_TURN.split(whole[len(start) :])[0].partition("<|START_OF_TURN_TOKEN|>")[0].rstrip()

    def read(self, text, prepared=None, tools=TOOLS):
        """Parse it whole and token by token, as the engine would show it."""
        prepared, vocabulary = prepared or self.prepare(), self.processor.tokenizer.vocabulary
        shown = prepared.jobs[0].sampling.shown_tokens
        tokens = self.reference.encode(text, add_special_tokens=False)
        text = vocabulary.decode(
            (t for t in tokens if t in shown or t not in vocabulary.special), keep_special=True
        )
        results = []
        for pieces in ([text], text, re.findall("(?s).{1,7}", text)):
            answer = Answer(prepared, tools)
            parts = [part for piece in pieces for part in answer.push(Delta(text=piece))]
            parts = join_parts(parts + answer.push(Delta(finish="stop")))
            results.append([json.loads(p.text) if p.kind == "arguments" else (p.kind, p.text) for p in parts])
        assert results[0] == results[1] == results[2]
        return results[0]


def assistant(calls, *, as_text=False, ids=("call_Zx81hQm20LpA", "toolu_2")):
    made = [
        {
            "id": each,
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(a) if as_text else a},
        }
        for each, (name, a) in zip(ids, calls, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


def as_parts(calls):
    return [part for name, arguments in calls for part in (("call", name), arguments)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def model(name, special=True):
        return Model(with_template(tmp_path_factory.mktemp("model"), TEMPLATES[name], special=special), name)

    return model


@pytest.mark.parametrize("special", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - WRITES_NO_CALL))
def test_the_turn_that_a_template_writes_comes_back_as_its_calls(model, name, special):
    own = model(name, special)
    for count in (1, 2) if own.traits.writes_several_calls else (1,):
        assert own.read(own.own_turn(CALLS[:count])) == as_parts(CALLS[:count])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "HuggingFaceTB-SmolLM3-3B",
            '<tool_call>{"name": "edit_all", "arguments": {"kind": "owl"}}</tool_call>',
        ),
        ("LFM2-8B-A1B", '<|tool_call_start|>[edit_all(kind="owl")]<|tool_call_end|>'),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            '<|tool_call|>[{"arguments": {"kind": "owl"}, "name": "edit_all"}]',
        ),
        (
            "fireworks-ai-llama-3-firefunction-v2",
            ' functools[{"name": "edit_all", "arguments": {"kind": "owl"}}]',
        ),
        (
            "Kimi-K2-Instruct",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.edit_all:12<|tool_call_argument_begin|>"
            '{"kind": "owl"}<|tool_call_end|><|tool_calls_section_end|>',
        ),
        (
            "openai-gpt-oss-120b",
            '<|channel|>commentary to=functions.edit_all <|constrain|>json<|message|>{"kind": "owl"}',
        ),
    ],
)
def test_formats_that_are_only_taught(model, name, text):
    assert model(name).read(text) == as_parts(CALLS[1:])


@pytest.mark.parametrize("joint", ["; ", "\n"])
def test_llamas_two_calls_come_back_though_its_template_writes_one(model, joint):
    own = model("meta-llama-Llama-3.1-8B-Instruct")
    assert own.read(joint.join(own.own_turn([each]) for each in CALLS)) == as_parts(CALLS)


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_valid_history_is_rendered_and_nothing_in_it_is_lost(model, name):
    def said(role, text, **more):
        return {"role": role, "content": text} | more

    def results(*ids):
        return [said("tool", f"word-{each[-1]}", tool_call_id=each) for each in ids]

    cut = assistant([("edit", '{"path": "word-cut')])
    histories = [
        [USER, assistant(CALLS), *results("toolu_2", "call_Zx81hQm20LpA")],
        [
            said("system", "word-1"),
            said("system", "word-2"),
            USER,
            said("user", "word-3"),
            said("system", "word-4"),
        ],
        [
            USER,
            assistant(CALLS[1:]) | {"content": "So.", "reasoning_content": "Hm."},
            *results("call_Zx81hQm20LpA"),
            USER,
        ],
        [said("assistant", "word-1"), said("assistant", "word-2"), USER],
        [USER, cut, *results("call_Zx81hQm20LpA")],
        [said("system", "word-1")],
    ]
    for history in histories:
        prompt = model(name).prompt(*history)
        assert "edit_all" in prompt
        assert [word for word in re.findall(r"word-\w+", str(history)) if word not in prompt] == []
    assert "y, z" in model(name).prompt(*histories[0])
    bare = replace(TOOLS, functions=({"name": "ring"},), allowed=("ring",))
    assert "ring" in model(name).prompt(USER, tools=bare)
    assert "edit_all" not in model(name).prompt(USER, tools=replace(TOOLS, mode="none"))


@pytest.mark.parametrize("special", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_model_makes_valid_forced_calls_after_reasoning_within_a_budget(model, name, special):
    own, tools = model(name, special), replace(TOOLS, mode="required", allowed=("edit_all",))
    request = {"choices": 3, "sampling": SamplingDefaults(seed=1, max_tokens=2000)}
    prepared = own.prepare(tools=tools, request=request, thinking=Thinking(budget=5, is_wanted=True))
    jobs = [replace(job, prompt=job.prompt[-8:]) for job in prepared.jobs]
    for whole in run(make_engine(own.folder, threads=1), *jobs):
        answer = Answer(prepared, tools)
        parts = [part for part in answer.push(whole) if part.kind != "reasoning"]
        assert answer.finish == "tool_calls", whole.text
        assert [part.text for part in parts[::2]] == ["edit_all"] * len(parts[1::2]), whole.text
        for part in parts[1::2]:
            jsonschema.validate(json.loads(part.text), FUNCTIONS[1]["parameters"])


@pytest.mark.parametrize("name", TEMPLATES)
def test_strict_tools_allow_a_text_a_call_and_a_text_before_a_call(model, name):
    own = model(name)
    strict = replace(TOOLS, functions=tuple(each | {"strict": True} for each in FUNCTIONS))
    prepared, layout = own.prepare(tools=strict, thinking=Thinking("none")), own.format
    calls = layout.tools.write(CALLS if layout.tools.between else CALLS[:1]).lstrip()
    texts = [calls, layout.answer_opener + "It is done."]
    texts += [f"Now.\n{calls}"] * (len(layout.tools.opener) > 2 and not layout.answer_opener)
    for text in texts:
        matcher = GrammarCompiler(own.processor.tokenizer.vocabulary).compile(
            prepared.jobs[0].sampling.grammar
        )
        for token in own.reference.encode(text, add_special_tokens=False):
            matcher.accept(token)
        assert own.read(text, prepared)[-1] in (ARGUMENTS, {"kind": "owl"}, ("content", "It is done."))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\nHm.</think>\n\nHoot."),
        ("Qwen3.5-4B", "Hm.</think>\n\nHoot."),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "Hm.</think>Hoot."),
        ("deepseek-ai-DeepSeek-V3.1", "Hm.</think>Hoot."),
        ("GLM-4.6", "\n<think>Hm.</think>\nHoot."),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]Hoot."),
        ("google-gemma-4-31B-it", "<|channel>thought\nHm.<channel|>Hoot."),
        ("Cohere2MoE", "Hm.<|END_THINKING|><|START_TEXT|>Hoot.<|END_TEXT|>"),
        ("Apriel-1.6-15b-Thinker-fixed", "Hm.[BEGIN FINAL RESPONSE]\nHoot.\n[END FINAL RESPONSE]"),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hoot.",
        ),
    ],
)
def test_reasoning_comes_apart_and_can_be_turned_off(model, name, text):
    own = model(name)
    prepared = own.prepare(tools=None, thinking=Thinking("high", params=("effort",)))
    assert own.read(text, prepared, None) == [("reasoning", "Hm."), ("content", "Hoot.")]
    assert prepared.ignored == ()
    assert own.prepare(tools=None, thinking=Thinking("none")).begins == "turn"
    assert own.prompt(USER, thinking=Thinking("none")) != own.prompt(USER, thinking=Thinking("high"))
    bound = own.prepare(
        tools=None, thinking=Thinking("high"), request={"constraint": Constraint("choice", ["Hoot."], "")}
    )
    matcher = GrammarCompiler(own.processor.tokenizer.vocabulary).compile(bound.jobs[0].sampling.grammar)
    for token in own.reference.encode(text.partition("Hoot.")[0] + "Hoot.", add_special_tokens=False):
        matcher.accept(token)
    assert matcher.is_complete


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",
        "GLM-4.7-Flash",
        "openai-gpt-oss-120b",
        "google-gemma-4-31B-it",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_reasoning_goes_back_where_the_template_wants_it(model, name):
    turn = assistant(CALLS[1:]) | {"reasoning_content": "Owls hoot."}
    result = {"role": "tool", "tool_call_id": "call_Zx81hQm20LpA", "content": "Done."}
    assert "Owls hoot." in model(name).prompt(USER, turn, result)


def test_a_template_that_has_no_tool_loop_gets_marked_results_and_answers_them_without_reasoning(model):
    own, high = model("HuggingFaceTB-SmolLM3-3B"), Thinking("high", params=("effort",))
    turns = [USER, assistant(CALLS[1:]), {"role": "tool", "tool_call_id": "a", "content": "17"}]
    prompt = own.prompt(*turns, thinking=high)
    assert "<tool_response>\n17\n</tool_response>" in prompt and prompt.endswith("<think>\n\n</think>\n")
    assert own.prepare(turns, thinking=high).ignored == ("effort",)
    assert own.prompt(*turns, USER, thinking=high).endswith("assistant\n")


def test_an_opener_that_the_prompt_has_already_written_is_not_reasoning(model):
    assert model("Qwen3.5-4B").read("<think>\nHm.</think>Hoot.") == [
        ("reasoning", "Hm."),
        ("content", "Hoot."),
    ]


def test_effort_goes_to_a_template_that_takes_it_and_is_otherwise_a_budget_or_named_as_ignored(model):
    low = Thinking("low", params=("reasoning_effort",))
    assert "Reasoning: low" in model("openai-gpt-oss-120b").prompt(USER, thinking=low)
    assert model("Qwen3.5-4B").prepare(thinking=low).jobs[0].reasoning.budget == 1024
    assert model("Qwen-Qwen2.5-7B-Instruct").prepare(thinking=low).ignored == ("reasoning_effort",)


R_PLUS, R7B = "CohereForAI-c4ai-command-r-plus-tool_use", "CohereForAI-c4ai-command-r7b-12-2024-tool_use"
GIGACHAT, SEPARATOR = "GigaChat3-10B-A1.8B", "<|message_sep|>"
_ACTION = '[{"tool_name": "edit_all", "parameters": {"kind": "owl"}}]'
_GIGACHAT_CALL = '\n\nfunction call<|role_sep|>\n{"name": "edit_all", "arguments": {"kind": "owl"}}'
_CALLED, _SAID = as_parts(CALLS[1:]), [("content", "So.")]


@pytest.mark.parametrize(
    ("name", "end", "text", "parts"),
    [
        (
            R_PLUS,
            "<|END_OF_TURN_TOKEN|>",
            f"So.\nAction:\n```json\n{_ACTION}```\n<|START_OF_TURN_TOKEN|>More",
            None,
        ),
        (R_PLUS, "</s>", "So.<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|>More", _SAID),
        (R_PLUS, "</s>", f"Action: {_ACTION}</s>", _CALLED),
        (R7B, "</s>", f"<|START_ACTION|>{_ACTION}<|END_ACTION|><|END_OF_TURN_TOKEN|>More", _CALLED),
        (GIGACHAT, SEPARATOR, f"{SEPARATOR}{_GIGACHAT_CALL}{SEPARATOR}More", _CALLED),
        (GIGACHAT, SEPARATOR, f"So.{SEPARATOR}{_GIGACHAT_CALL}{SEPARATOR}More", None),
        (GIGACHAT, SEPARATOR, f"So.{SEPARATOR}\n\nfunction result<|role_sep|>\nMore", _SAID),
        (GIGACHAT, SEPARATOR, f"So.{SEPARATOR}{SEPARATOR}More", _SAID),
        (GIGACHAT, "</s>", f"So.{SEPARATOR}{_GIGACHAT_CALL}{SEPARATOR}\n\n</s>", None),
    ],
)
def test_an_answer_ends_with_its_turn_whichever_end_token_it_has(tmp_path, name, end, text, parts):
    """None stands for a text and then a call."""
    ending = AutoTokenizer.from_pretrained(with_template(tmp_path, TEMPLATES[name])).convert_tokens_to_ids(
        end
    )
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": {ending}}}')
    own, parts = Model(tmp_path, name), parts or _SAID + _CALLED
    vocabulary = own.processor.tokenizer.vocabulary
    # A grammar takes only the template's own spacing, which the texts for GigaChat have.
    for is_strict in (False, True) if end == SEPARATOR else (False,):
        tools = replace(TOOLS, functions=tuple(each | {"strict": is_strict} for each in FUNCTIONS))
        [job] = (prepared := own.prepare(tools=tools)).jobs
        matcher = job.sampling.grammar and GrammarCompiler(vocabulary).compile(job.sampling.grammar)
        completion, tokens = Completion(job, vocabulary, matcher), iter(own.reference.encode(text)[1:])
        while not completion.is_over:
            token = next(tokens)
            assert completion.allows(token)
            completion.accept(token)
        read = Answer(prepared, tools).push(completion.take_delta())
        assert [json.loads(p.text) if p.kind == "arguments" else (p.kind, p.text) for p in read] == parts


def test_a_budget_closes_reasoning_that_only_the_prompts_end_shows(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{{ '<th' + 'ink>' }}"
    own = Model(with_template(tmp_path, template), "")
    request = {
        "constraint": Constraint("json", {"enum": [7]}, ""),
        "sampling": SamplingDefaults(seed=1, max_tokens=60),
    }
    prepared = own.prepare(tools=None, request=request, thinking=Thinking(budget=4, params=("budget",)))
    [whole] = run(make_engine(own.folder, threads=1), *prepared.jobs)
    assert Answer(prepared, None).push(whole)[-1][:2] == ("content", "7") and prepared.ignored == ()
    closer = own.reference.encode("</think>", add_special_tokens=False)
    assert len(closer) > 1 and 4 + len(closer) <= whole.reasoning_tokens <= 8 + len(closer)


@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", "google-gemma-2-2b-it"])
def test_a_default_system_message_keeps_the_template(model, name):
    plain = model(name)
    config = ModelConfig.model_validate(
        model_file(plain.folder, generation={"default_system_message": "Hoot."})
    )
    renderer = InputProcessor(config, plain.folder).tokenizer.chat

    def system(text):
        return {"role": "system", "content": text}

    for sent, wanted in (((USER,), (system("Hoot."), USER)), ((system("Own."), USER),) * 2):
        assert renderer.render(Conversation(messages=sent)).text == plain.prompt(*wanted, tools=None)


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=4)
@given(texts=st.lists(st.text(" \n<|>aé", max_size=6), min_size=6, max_size=6))
def test_each_turn_has_the_ids_of_its_whole_history(model, monkeypatch, name, texts):
    """Some templates drop the reasoning of earlier turns once the user has spoken again."""
    for module in (segments, tokenizer):
        monkeypatch.setattr(module, "SEGMENT_CHARACTERS", 1)
    own, history = model(name), [USER]
    exchanges = [
        [
            assistant(CALLS[1:], ids=["abcdefgh1"]) | {"reasoning_content": f"So{texts[0]}"},
            {"role": "tool", "tool_call_id": "abcdefgh1", "content": texts[1]},
        ],
        [{"role": "assistant", "content": f"{texts[2]}.", "reasoning_content": texts[3]}, USER],
        [{"role": "assistant", "content": f".{texts[4]}"}, {"role": "user", "content": texts[5]}],
    ]
    for exchange in exchanges:
        history += exchange
        chat = Conversation(messages=tuple(history), tools=TOOLS)
        whole = own.processor.tokenizer.tokenize(chat, add_special_tokens=False)
        assert own.prepare(history).jobs[0].prompt == whole
