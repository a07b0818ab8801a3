import json
import shutil
from dataclasses import replace

import pytest

from aviary.config.schema import ModelConfig, SamplingDefaults
from aviary.engine.inputs.processor import InputProcessor
from aviary.engine.limits import resolve_limits
from aviary.engine.outputs.answer import Answer
from aviary.engine.request import Conversation, Delta, Request, Tools
from aviary.errors import ContextTooLong, SetupError
from tests.support.engines import make_engine, model_file, run


def prepare(folder, request, **settings):
    config = ModelConfig.model_validate(model_file(folder, **settings))
    return InputProcessor(config, folder).prepare(request, resolve_limits(config, 2048))


def test_defaults_come_from_the_request_then_the_file_then_the_checkpoint(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.1, "top_p": 0.1, "top_k": 1}))
    generation = {"generate_kwargs": {"temperature": 0.2, "top_p": 0.2}, "stopping_sequences": ["END", 7]}
    request = Request(prompts=("owl",), sampling=SamplingDefaults(temperature=0.3), stop=("mine",))
    sampling = prepare(folder, request, generation=generation).jobs[0].sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0.3, 0.2, 1)
    assert (sampling.stop, sampling.stop_token_ids) == (("END", "mine"), (7,))


def test_max_input_length_is_honoured(tiny):
    assert prepare(tiny, Request(prompts=((11,) * 10,)), policy={"max_input_length": 10}).prompt_tokens == 10
    with pytest.raises(ContextTooLong, match="may have 10"):
        prepare(tiny, Request(prompts=((11,) * 11,)), policy={"max_input_length": 10})


def test_the_context_shrinks_to_a_small_kv_pool(tiny):
    policy = {"max_batch_total_tokens": 128}
    with pytest.raises(ContextTooLong, match="128"):
        prepare(tiny, Request(prompts=((11,) * 200,)), policy=policy)
    small = prepare(
        tiny, Request(prompts=((11,) * 5,), sampling=SamplingDefaults(ignore_eos=True)), policy=policy
    )
    assert len(run(make_engine(tiny, policy=policy), *small.jobs)[0].tokens) == 123


def test_choices_share_their_prompts_blocks(tiny):
    engine = make_engine(tiny)
    for key, each in enumerate(prepare(tiny, Request(prompts=((11,) * 161,), choices=4)).jobs):
        engine.add(key, engine.prepare(each))
    assert len(engine.step()) == 4
    assert engine.load().kv_tokens_in_use <= 160 + 4 * 16


@pytest.mark.parametrize(("caching", "cached"), [(True, 32), (False, 0)])
def test_prefix_caching_can_be_turned_off(tiny, caching, cached):
    engine, request = (
        make_engine(tiny),
        Request(prompts=((11,) * 40,), sampling=SamplingDefaults(max_tokens=1)),
    )
    for _ in range(2):
        [output] = run(engine, *prepare(tiny, request, scheduler={"prefix_caching": caching}).jobs)
    assert output.cached_tokens == cached


def test_a_prompt_format_replaces_the_template(tiny):
    layout = {"system": "[{instruction}]", "user": "Q:{instruction} ", "assistant": "A:{instruction} "}
    layout |= {"trailing_assistant": "A:", "default_system_message": "Be brief"}
    turns = tuple({"role": role, "content": " x "} for role in ("user", "assistant", "user"))
    request = Request(prompts=(Conversation(messages=turns),), echo=True)
    assert prepare(tiny, request, generation={"prompt_format": layout}).echoes == (
        "[Be brief]Q:x A:x Q:x A:",
    )


def test_the_model_file_can_give_the_template_its_variables_and_the_formats(tiny):
    generation = {
        "chat_template": "{{ greeting }} {{ messages[-1].content }}",
        "chat_template_kwargs": {"greeting": "Hello"},
        "tool_format": "pythonic",
        "reasoning_format": {"start": "<hm>", "end": "</hm>"},
    }
    tools = Tools(functions=({"name": "ring"},), mode="auto", allowed=("ring",), parallel=True)
    chat = Conversation(messages=({"role": "user", "content": "owl"},), tools=tools)
    prepared = prepare(tiny, Request(prompts=(chat,), echo=True), generation=generation)
    assert (
        prepared.echoes[0].startswith("Hello You can call")
        and '[function_name(parameter="value")]' in prepared.echoes[0]
    )
    parts = Answer(prepared, tools).push(Delta(text="<hm>So.</hm>[ring()]", finish="stop"))
    assert [part.text for part in parts] == ["So.", "ring", "{}"]
    overriding = Request(
        prompts=(replace(chat, tools=None, template_options={"greeting": "Bye"}),), echo=True
    )
    assert prepare(tiny, overriding, generation=generation).echoes == ("Bye owl",)
    with pytest.raises(SetupError, match="chat_template cannot be rendered"):
        prepare(tiny, overriding, generation={"chat_template": "{% if %}"})


def test_a_huge_message_is_refused_before_it_is_rendered(tiny):
    template = "{% set text = messages[-1].content | trim %}{{ text if text | length < 999 else 1 / 0 }}"

    def ask(content):
        chat = Conversation(messages=({"role": "user", "content": content},))
        return prepare(tiny, Request(prompts=(chat,)), generation={"chat_template": template})

    with pytest.raises(ContextTooLong, match="Yours has at least"):
        ask("owl " * 300_000)
    assert ask("owl" + " " * 1_200_000).prompt_tokens == ask("owl").prompt_tokens
