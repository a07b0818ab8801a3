"""Agent frameworks and coding agents, unchanged."""

import asyncio
from functools import partial

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.agentic.conftest import KEY, KEYS, OTHER_KEY
from tests.support.checkpoints import download
from tests.support.cut_off import run_beside, start_cut_off
from tests.support.script import call
from tests.support.service import Service
from tests.support.upstream import remote_file
from tests.support.wire import user

agents.set_tracing_disabled(True)


class Report(pydantic.BaseModel):
    city: str
    degrees: int


REPORT = Report(city="Oslo", degrees=7)
MODELS = ["wren", "via-openai", "via-anthropic"]


def weather(city: str) -> str:
    """Say how warm a city is."""
    return f"7 degrees in {city}"


@pytest.fixture
def forecasting(script):
    script.says(
        f"<think>Ask.</think>{call('weather', city='Oslo')}", after_result='{"city": "Oslo", "degrees": 7}'
    )
    yield
    assert "7 degrees in Oslo" in script.last_prompt


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents(service, forecasting, kind):
    model = kind("wren", service.client(KEY, openai.AsyncOpenAI))
    agent = agents.Agent("Forecaster", model=model, tools=[agents.function_tool(weather)], output_type=Report)
    assert asyncio.run(agents.Runner.run(agent, "Oslo?")).final_output == REPORT


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_pydantic_ai(service, script, kind):
    script.says(call("weather", city="Oslo"), after_result=call("final_result", city="Oslo", degrees=7))
    if kind is AnthropicModel:
        provider = AnthropicProvider(base_url=service.url, api_key=KEY)
    else:
        provider = OpenAIProvider(base_url=f"{service.url}/v1", api_key=KEY)
    agent = pydantic_ai.Agent(kind("wren", provider=provider), tools=[weather], output_type=Report)
    assert asyncio.run(agent.run("Oslo?")).output == REPORT
    assert "7 degrees in Oslo" in script.last_prompt


@pytest.mark.slow
def test_a_real_model_with_no_tool_format_answers_once_it_has_the_result(tmp_path):
    name, asked = "HuggingFaceTB/SmolLM2-1.7B-Instruct", []
    download(name)

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        return asked.append(city) or "Sunny, 7 degrees."

    with Service(tmp_path).start(name, flags=["--embedded"]) as service:
        model = agents.OpenAIResponsesModel(name, service.client(kind=openai.AsyncOpenAI))
        settings = agents.ModelSettings(temperature=0, max_tokens=80)
        agent = agents.Agent(
            "Forecaster", model=model, tools=[agents.function_tool(get_weather)], model_settings=settings
        )
        answer = asyncio.run(
            agents.Runner.run(agent, "What is the weather in Oslo?", max_turns=3)
        ).final_output
    assert asked == ["Oslo"] and "7" in answer and "<tool" not in answer


def test_anthropics_tool_runner(claude, forecasting):
    body = {"model": "wren", "max_tokens": 500, "messages": user("Oslo?"), "output_format": Report}
    runner = claude.beta.messages.tool_runner(**body, tools=[anthropic.beta_tool(weather)])
    assert runner.until_done().parsed_output == REPORT


@pytest.fixture(scope="module")
def cut_off(tmp_path_factory, script):
    """A service in a network namespace that has only loopback, and a way to run a command beside it.

    Its remote models call the service itself, in each protocol.
    """
    with Service(tmp_path_factory.mktemp("cut-off"), KEYS | {"UPSTREAM_KEY": OTHER_KEY}) as service:
        settings = {"model": "wren", "api_key_env": "UPSTREAM_KEY"}
        remote = [
            remote_file(service.url, name, name.removeprefix("via-"), **settings) for name in MODELS[1:]
        ]
        yield service.url, partial(run_beside, start_cut_off(service, script.model(), *remote))


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_codex_edits_a_file(cut_off, script, tmp_path, model):
    (url, run), file = cut_off, tmp_path / "bird.txt"
    file.write_text("An owl.\n")
    edit = call("exec_command", cmd="sed -i s/owl/eagle/ bird.txt", login=False)
    script.says(f"<think>Edit it.</think>{edit}", after_result="It is an eagle now.")
    provider = f'model_providers.aviary={{name="Aviary", base_url="{url}/v1", env_key="AVIARY_API_KEY"}}'
    settings = ["-m", model, "-c", "model_provider=aviary", "-c", provider, "-c", "analytics.enabled=false"]
    # Its own sandbox needs rights that a container lacks.
    command = [
        "codex",
        "exec",
        "--skip-git-repo-check",
        "--sandbox",
        "danger-full-access",
        *settings,
        "Edit it.",
    ]
    assert "It is an eagle now." in run(tmp_path, command, {"AVIARY_API_KEY": KEY})
    assert file.read_text() == "An eagle.\n"


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_claude_code_edits_a_file(cut_off, script, tmp_path, model):
    (url, run), file = cut_off, tmp_path / "bird.txt"
    file.write_text("An owl.\n")
    edit = call("Edit", file_path=str(file), old_string="owl", new_string="eagle", replace_all=False)
    script.says(
        f"<think>Edit it.</think>{call('Read', file_path=str(file))}{edit}",
        after_result="It is an eagle now.",
    )
    settings = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_MODEL": model}
    command = ["claude", "--print", "Edit it.", "--permission-mode", "acceptEdits"]
    assert "It is an eagle now." in run(
        tmp_path, command, settings | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    )
    assert file.read_text() == "An eagle.\n"
