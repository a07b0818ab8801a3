"""A line of vLLM's config file means what its flag means."""

import shlex

import pytest

from aviary.config.overrides import override, read_vllm_config, split_arguments
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError

BASE = ModelConfig(engine_config={"model_id": "acme/wren"})
NO_THINKING = {"generation": {"chat_template_kwargs": {"enable_thinking": False}}}
ADAPTER = {"lora_adapters": [{"model_id": "a", "hf_model_id": "acme/a"}]}
SWITCH = "default-chat-template-kwargs"


def both(tmp_path, line, flags):
    (path := tmp_path / "config.yaml").write_text(line)
    models, options = split_arguments([*shlex.split(flags), "--seed=1", "acme/wren"])
    del options["seed"]
    assert models == ["acme/wren"]
    from_file, from_flags = override(BASE, read_vllm_config(path), {}), override(BASE, options, {})
    assert from_file == from_flags
    return from_file


@pytest.mark.parametrize(
    ("line", "flags", "settings"),
    [
        (
            f"""{SWITCH}: '{{"enable_thinking": false}}'""",
            f"""--{SWITCH} '{{"enable_thinking": false}}'""",
            NO_THINKING,
        ),
        (
            f"""{SWITCH}: |\n  {{\n   "enable_thinking": false\n  }}""",
            f"--{SWITCH}.enable_thinking false",
            NO_THINKING,
        ),
        (f"{SWITCH}:\n  enable_thinking: false", f"--{SWITCH}.enable_thinking=false", NO_THINKING),
        ("max-model-len: 32k", "--max-model-len 32k", {"scheduler": {"policy": {"max_total_tokens": 32000}}}),
        (
            "no-enable-prefix-caching: true",
            "--no-enable-prefix-caching",
            {"scheduler": {"prefix_caching": False}},
        ),
        ("revision: '1234567'", "--revision 1234567", {"model_init_kwargs": {"revision": "1234567"}}),
        ("lora-modules:\n- {name: a, path: acme/a}", "--lora-modules a=acme/a", ADAPTER),
        (
            "override-generation-config: {max_new_tokens: 5}",
            """--override-generation-config '{"max_new_tokens": 5}'""",
            {"generation": {"generate_kwargs": {"max_tokens": 5}}},
        ),
    ],
)
def test_a_line_means_what_its_flag_means(tmp_path, line, flags, settings):
    config, _ = both(tmp_path, line, flags)
    wanted = ModelConfig(engine_config={"model_id": "acme/wren", "hf_model_id": "acme/wren"} | settings)
    assert config.engine_config == wanted.engine_config


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("enable-prompt-tokens-details: true", "--enable-prompt-tokens-details"),
        ("scheduling-policy: fcfs", "--scheduling-policy fcfs"),
        ("cudagraph-capture-sizes: [1, 2]", "--cudagraph-capture-sizes 1 2"),
        ("enable-prompt-embeds: false", "--no-enable-prompt-embeds"),
        ("response-role: assistant", "--response-role assistant"),
    ],
)
def test_an_option_that_changes_no_answer_is_dropped_with_a_note(tmp_path, line, flags):
    _, [(flag, what)] = both(tmp_path, line, flags)
    assert flag == f"--{line.partition(':')[0]}" and what.startswith("is dropped")


@pytest.mark.parametrize("flags", ["--response-role bot", "--enable-prompt-embeds"])
def test_one_that_would_change_an_answer_is_refused(flags):
    with pytest.raises(SetupError, match=flags.split()[0]):
        override(BASE, split_arguments(flags.split())[1], {})
