"""LiteLLM's config.yaml."""

import os
from decimal import Decimal
from unittest import mock

import pytest
import yaml

from aviary.config.dialects.litellm_providers import PROVIDERS
from aviary.config.loader import read_models
from aviary.errors import SetupError


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def entry(name, model="openai/gpt-4o", info=None, **parameters):
    return {"model_name": name, "litellm_params": {"model": model} | parameters, "model_info": info}


def read(*entries, **sections):
    text = yaml.safe_dump({"model_list": list(entries)} | sections, sort_keys=False)
    return {model.config.model_id: model.config for model in read_models([text])}


def test_an_entry_becomes_a_remote_model():
    os.environ |= {"BASE": "https://eu.openai.azure.com/", "RATE": "60"}
    prices = {"input_cost_per_token": 2.5e-06, "output_cost_per_token": "0.00001"}
    given = entry(
        "chat",
        "azure/my-gpt",
        {"max_input_tokens": 128000, "mode": "chat", "supports_vision": True} | prices,
        api_base="os.environ/BASE",
        api_key="os.environ/EU_KEY",
        api_version="2024-10-21",
        rpm="os.environ/RATE",
        timeout=30,
        temperature=0.2,
        extra_headers={"X-Team": 7},
    )
    settings = {
        "num_retries": 2,
        "request_timeout": 99,
        "drop_params": True,
        "set_verbose": True,
        "cache": False,
    }
    config = read(given, litellm_settings=settings, router_settings={"cooldown_time": 30})["chat"]
    assert config.remote.model_dump(exclude_defaults=True) == {
        "url": "https://eu.openai.azure.com/openai/v1",
        "model": "my-gpt",
        "api_key_env": "EU_KEY",
        "timeout_s": 30,
        "retries": 2,
        "rest_s": 30,
        "requests_per_minute": 60,
        "drop_params": True,
        "headers": {"x-team": "7"},
    }
    assert (config.price.input, config.price.output) == (Decimal("2.5"), 10)
    assert config.engine_config.generation.generate_kwargs.temperature == 0.2


def test_deployments_of_a_name_share_it_and_fall_back_on_each_other_first():
    configs = read(
        *(
            entry("chat", rpm=300),
            entry("chat", rpm=100, info={"id": "west"}),
            entry("chat", rpm=100, order=2),
        ),
        *(entry("claude", "claude-sonnet-4-5"), entry("last"), entry("vectors", "text-embedding-3-small")),
        litellm_settings={"default_fallbacks": ["last"]},
        router_settings={"fallbacks": [{"chat": ["claude"]}], "model_group_alias": {"gpt-4": "chat"}},
    )
    assert list(configs) == ["chat/1", "west", "chat/3", "claude", "last", "vectors"]
    assert configs["chat/1"].aliases["chat"] == 3 * configs["west"].aliases["gpt-4"]
    assert configs["chat/3"].aliases["chat"] > 1000 * configs["west"].aliases["chat"]  # Only it has an order.
    assert [configs[name].fallbacks for name in ("west", "claude", "last", "vectors")] == [
        *(("chat", "claude", "last"), ("last",), (), ())
    ]
    assert configs["claude"].remote.protocol == "anthropic"


def test_a_key_in_the_file_stays_out_of_the_config_and_a_usual_key_goes_only_to_its_provider():
    os.environ["OPENAI_API_KEY"] = "sk-real"
    elsewhere = {"api_base": "http://127.0.0.1:9/v1"}
    configs = read(
        *(entry("a", api_key="sk-written"), entry("b"), entry("c", **elsewhere), entry("d", api_key="none")),
        entry("e", litellm_credential_name="shared"),
        environment_variables={"FROM_FILE": "sk-section"},
        credential_list=[
            {"credential_name": "shared", "credential_values": {"api_key": "os.environ/FROM_FILE"}}
        ],
    )
    keys = [os.environ.get(config.remote.api_key_env or "") for config in configs.values()]
    assert keys == ["sk-written", "sk-real", None, None, "sk-section"] and "sk-" not in repr(configs)


def test_all_that_we_lack_is_refused_by_name_and_line_at_once():
    with pytest.raises(SetupError) as caught:
        read(
            *(entry("a", "bedrock/claude", aws_region_name="x"), entry("*", "openai/*")),
            entry("c", api_base="os.environ/NO_SUCH", api_key="sk-secret", mock_response="Hi"),
            litellm_settings={"cache": True, "success_callback": ["langfuse"], "fallbacks": [{"c": ["z"]}]},
            router_settings={"routing_strategy": "least-busy", "context_window_fallbacks": [{"a": ["c"]}]},
            general_settings={"database_url": "postgres://ann:secret@db"},
            guardrails=[{"guardrail_name": "pii"}],
        )
    lines = str(caught.value).splitlines()
    assert ":4: model_list.0.litellm_params.model: the provider 'bedrock' is not supported" in lines[0]
    named = "wildcards NO_SUCH mock_response cache success_callback 'z' routing_strategy context_window"
    named += " database guardrails"
    assert [word for word in named.split() if word not in str(caught.value)] == [] and len(lines) == 11
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (entry("a", timeout=-1), r":5: model_list.0.litellm_params.timeout: must be greater"),
        (
            entry("a", api_base="localhost:8000"),
            r":5: model_list.0.litellm_params.api_base: must be a base URL",
        ),
        (entry("a", input_cost_per_token="free"), "input_cost_per_token: must be a valid decimal"),
        (entry("a", "hosted_vllm/qwen"), "api_base: this key is required"),
        (entry("a", "mystery"), "must be PROVIDER/MODEL"),
        ({"model_name": "a"}, "model: this key is required"),
        ("a", "must be a section"),
    ],
)
def test_a_mistake_is_named_where_it_was_written(given, words):
    with pytest.raises(SetupError, match=words):
        read(given)


def test_providers_are_where_litellm_has_them():
    import litellm

    ours = {name: provider.url for name, provider in PROVIDERS.items() if provider.is_hosted}
    theirs = {name: litellm.get_llm_provider(f"{name}/model")[3] for name in ours}
    known = {name: url for name, url in theirs.items() if url}
    assert len(known) > 8 and {name: ours[name] for name in known} == known
