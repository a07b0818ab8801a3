import json
import re
import shutil

import pydantic
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from aviary.cli.main import app
from aviary.config.loader import load_models, read_models
from aviary.engine.footprint import estimate_footprint
from aviary.engine.inputs.chat import apply_prompt_format
from aviary.errors import SetupError
from tests.support.families import edit_config
from tests.support.foreign import needs_old_files
from tests.support.paths import DATA
from tests.support.service import Service

AVIARY = """\
deployment_config:
  max_concurrent_queries: 9000
  autoscaling_config:
    max_replicas: 3
    target_num_ongoing_requests_per_replica: 12.0
    smoothing_factor: 0.5
    metrics_interval_s: 10.0
  ray_actor_options: {resources: {accelerator_type_cpu: 0.01, disk: 1}}
engine_config:
  model_id: acme/wren
  type: TextGenerationInferenceEngine
  colour: brown
  s3_mirror_config:
    bucket_uri: s3://birds/wren
    s3_sync_args: [--no-sign-request, --endpoint-url, "http://127.0.0.1:9"]
  model_init_kwargs: {revision: 0123456, quantize: bitsandbytes, sharded: true}
  scheduler:
    policy: {max_total_tokens: 512, waiting_served_ratio: 1.5}
  generation:
    generate_kwargs: {do_sample: no, temperature: 0.7, max_new_tokens: 40, ignore_eos_token: true}
    stopping_sequences: [END, "7", [8], 9, [10, "11"]]
scaling_config:
  num_workers: 2
  resources_per_worker: {accelerator_type_a100_80g: 0.01, disk: 1}
"""

RAYLLM = """\
deployment_config: {max_concurrent_queries: 64}
multiplex_config: {max_num_models_per_replica: 4}
engine_config:
  model_id: acme/wren
  type: VLLMEngine
  env_vars_to_propogate: [HUGGING_FACE_HUB_TOKEN]
  engine_kwargs:
    dtype: half
    max_num_seqs: 8
    max_num_batched_tokens: 4096
    gpu_memory_utilization: 0.9
  generation:
    generate_kwargs: {max_tokens: 40, do_sample: false}
scaling_config: {num_workers: 1, num_gpus_per_worker: 0, resources_per_worker: {accelerator_type_a10: 1}}
"""

SERVE_LLM = """\
model_loading_config:
  model_id: wren
  model_source: acme/wren
accelerator_type: A10
runtime_env: {env_vars: {BIRDS: 007}}
engine_kwargs:
  tensor_parallel_size: 2
  pipeline_parallel_size: 2
  max_model_len: 1024
  revision: 0123456
  enable_prefix_caching: false
  enforce_eager: true
deployment_config:
  name: birds
  num_replicas: 2
  max_ongoing_requests: 1000000000
"""


def load(text):
    [config] = load_models([text])
    return config


def written(config):
    return config.model_dump(mode="json", exclude_defaults=True)


def test_an_aviary_file_gets_todays_names_and_its_own_defaults():
    assert written(load(AVIARY)) == {
        "engine_config": {
            "model_id": "acme/wren",
            "s3_mirror_config": {
                "bucket_uri": "s3://birds/wren",
                "anonymous": True,
                "endpoint_url": "http://127.0.0.1:9",
            },
            "model_init_kwargs": {"revision": "0123456", "quantize": "int8"},
            "scheduler": {"policy": {"max_total_tokens": 512, "max_input_length": 511}},
            "generation": {
                "generate_kwargs": {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
                | {"top_k": 0, "top_p": 1, "repetition_penalty": 1},
                "stopping_sequences": ["END", 7, 8, 9, [10, 11]],
            },
        },
        "scaling_config": {"num_workers": 2, "num_gpus_per_worker": 1, "num_cpus_per_worker": 1}
        | {"resources_per_worker": {"accelerator_type:A100": 0.001, "disk": 1}},
        "deployment_config": {
            "max_ongoing_requests": 4096,
            "autoscaling_config": {"max_replicas": 3, "target_ongoing_requests": 12}
            | {"upscaling_factor": 0.5, "downscaling_factor": 0.5},
            "ray_actor_options": {"resources": {"disk": 1}},
        },
    }


def test_a_rayllm_file():
    config = load(RAYLLM)
    engine = config.engine_config
    assert engine.model_init_kwargs.dtype == "float16"
    assert engine.scheduler.policy.max_total_tokens == 2048
    assert engine.scheduler.policy.max_batch_prefill_tokens == 4096
    assert engine.generation.generate_kwargs.max_tokens == 40
    assert engine.generation.generate_kwargs.temperature == 1  # RayLLM never read do_sample.
    assert config.deployment_config.max_ongoing_requests == 8
    assert config.scaling_config.resources_per_worker == {}


def test_a_rayllm_embedding_file():
    engine = {"model_id": "a/b", "type": "EmbeddingEngine", "model_type": "embedding", "max_batch_size": 8}
    assert written(load({"engine_config": engine | {"tokenizer_id": "a/b"}})) == {
        "engine_config": {"model_id": "a/b", "scheduler": {"policy": {"max_total_tokens": 512}}}
    }


def test_an_llm_config():
    assert written(load(SERVE_LLM)) == {
        "engine_config": {
            "model_id": "wren",
            "hf_model_id": "acme/wren",
            "runtime_env": {"env_vars": {"BIRDS": "007"}},
            "model_init_kwargs": {"revision": "0123456"},
            "scheduler": {"policy": {"max_total_tokens": 1024}, "prefix_caching": False},
        },
        "scaling_config": {"num_workers": 4, "pipeline_stages": 2, "num_gpus_per_worker": 1}
        | {"resources_per_worker": {"accelerator_type:A10G": 0.001}},
        "deployment_config": {"autoscaling_config": {"min_replicas": 2}, "max_ongoing_requests": 4096},
    }


@pytest.mark.parametrize("source", ["s3://anonymous@birds/wren", {"bucket_uri": "s3://anonymous@birds/wren"}])
def test_an_llm_config_with_a_mirror_and_bundles(source):
    config = load(
        {
            "model_loading_config": {"model_id": "wren", "model_source": source},
            "engine_kwargs": {"tensor_parallel_size": 2},
            "placement_group_config": {"bundles": [{"CPU": 3, "disk": 1}] * 2, "strategy": "SPREAD"},
            "deployment_config": {"num_replicas": "auto"},
        }
    )
    assert config.engine_config.s3_mirror_config.bucket_uri == "s3://anonymous@birds/wren"
    assert config.deployment_config.autoscaling_config.most_replicas == 100
    assert config.scaling_config.model_dump(exclude_unset=True) == {
        "num_workers": 2,
        "num_gpus_per_worker": 0,
        "num_cpus_per_worker": 3,
        "placement_strategy": "SPREAD",
        "resources_per_worker": {"disk": 1},
    }


def test_an_llm_config_may_be_an_object():
    class LLMConfig(pydantic.BaseModel):  # Ray's own cannot be imported without vLLM.
        model_loading_config: dict
        callback_config: dict = pydantic.Field({"raise_error_on_callback": True})

    config = load(LLMConfig(model_loading_config={"model_id": "a/b"}))
    assert config.model_dump(exclude_unset=True) == {"engine_config": {"model_id": "a/b"}}


def prompt(kind, layout, *turns):
    engine = {"model_id": "a", "type": kind, "generation": {"prompt_format": layout}}
    messages = [{"role": role, "content": content} for role, content in turns]
    return apply_prompt_format(
        load({"engine_config": engine}).engine_config.generation.prompt_format, messages
    )


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("TextGenerationInferenceEngine", "<sys></sys>\nQ:  2+2? \nA: 4\nQ: And 3+3?\nA:"),
        ("VLLMEngine", "Q: 2+2?\nA: 4\nQ: And 3+3?\nA:"),
        (None, "Q: 2+2?\nA: 4\nQ: And 3+3?\nA:"),
    ],
)
def test_each_dialect_has_its_prompt_rules(kind, expected):
    layout = {
        "system": "<sys>{instruction}</sys>\n",
        "user": "Q: {instruction}\n",
        "assistant": "A: {instruction}\n",
        "trailing_assistant": "A:",
    }
    assert prompt(kind, layout, ("user", " 2+2? "), ("assistant", "4"), ("user", "And 3+3?")) == expected


def test_rayllm_can_put_the_system_message_in_the_first_user_turn():
    layout = {
        "system": "({instruction}) ",
        "user": "<u>{system}{instruction}</u>",
        "assistant": "<a>{instruction}</a>",
        "trailing_assistant": "<a>",
        "system_in_user": True,
    }
    turns = ("user", "Hi "), ("system", " Be brief"), ("assistant", "Hello"), ("user", "Bye")
    assert prompt("VLLMEngine", layout, *turns) == "<u>( Be brief) Hi</u><a>Hello</a><u>Bye</u><a>"


def test_a_file_with_no_type_is_old_only_if_it_has_the_old_templates_whole_shape():
    file = yaml.safe_load(AVIARY)
    del file["engine_config"]["type"]
    with pytest.raises(SetupError, match=r"per_replica: is an older spelling.* engine_config\.type"):
        load(file)
    layout = dict.fromkeys(("system", "user", "assistant", "trailing_assistant"), "{instruction}")
    file["engine_config"]["generation"]["prompt_format"] = layout
    assert read_models([file])[0].dialect == "Aviary 0.2"


@pytest.mark.parametrize(
    ("text", "old", "new", "line", "words"),
    [
        (AVIARY, "9000", "many", 2, "max_concurrent_queries: must be a valid integer"),
        (AVIARY, "12.0", "-1", 5, "target_num_ongoing_requests_per_replica: must be greater than 0"),
        (AVIARY, "0.5", "0", 6, "smoothing_factor: must be greater than 0"),
        (AVIARY, "waiting_served_ratio", "max_waiting_tokens", 18, "max_waiting_tokens: unknown key"),
        (AVIARY, "--no-sign-request", "--delete", 15, "s3_sync_args: --delete is not supported"),
        (AVIARY, "TextGenerationInferenceEngine", "Steam", 11, "engine_config.type: must be Text"),
        (RAYLLM, "VLLMEngine", "TRTLLMEngine", 5, "cannot run TensorRT engines"),
        (RAYLLM, "dtype: half", "dtype: hlaf", 8, "engine_kwargs.dtype: must be"),
        (RAYLLM, "dtype: half", "rope_scaling: 2", 8, "engine_kwargs.rope_scaling: this option of vLLM's"),
        (RAYLLM, "dtype: half", "quantization: fp8", 8, "fp8 is not supported"),
        (RAYLLM, "HUGGING_FACE_HUB_TOKEN", "BIRDS", 6, "set BIRDS on the nodes"),
        (RAYLLM, "env_vars_to_propogate", "gcs_mirror_config", 6, "gcs_mirror_config: is not supported"),
        (RAYLLM, "env_vars_to_propogate", "colour", 6, "colour: unknown key"),
        (RAYLLM, "max_tokens: 40", "n: 2", 13, "generate_kwargs.n: is not supported"),
        (SERVE_LLM, "acme/wren", "gs://birds", 3, "model_source: gs:// is not supported"),
        (SERVE_LLM, "model_source", "tokenizer_source", 3, "tokenizer_source: is not supported"),
        (SERVE_LLM, "model_source", "source", 3, "model_loading_config.source: unknown key"),
        (SERVE_LLM, "A10", "TPU-V4", 4, "TPUs are not supported"),
        (SERVE_LLM, "1024", "1", 9, "engine_kwargs.max_model_len: must be greater"),
        (
            SERVE_LLM,
            "accelerator_type: A10",
            "lora_config: {dynamic_lora_loading_path: 'gs://a'}",
            4,
            "gs:// is not supported",
        ),
        (SERVE_LLM, "model_loading_config", "applications", 1, "give it to `serve run`"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_named_as_its_author_wrote_it(text, old, new, line, words):
    with pytest.raises(SetupError, match=rf"inline model 1:{line}: .*{re.escape(words)}"):
        load(text.replace(old, new))


def places(node):
    for key, value in node.items():
        yield node, key
        if isinstance(value, dict):
            yield from places(value)


@settings(max_examples=300)
@given(st.sampled_from([AVIARY, RAYLLM, SERVE_LLM]).map(yaml.safe_load), st.data())
def test_a_value_of_the_wrong_kind_is_refused_or_read_but_never_crashes(file, data):
    section, key = data.draw(st.sampled_from(list(places(file))))
    section[key] = data.draw(
        st.sampled_from([None, 0, -1, 1.5, True, "", "x", [], [[]], [{}], {}, {"a.b": []}])
    )
    try:
        assert load(yaml.safe_dump(file)).model_id
    except SetupError as error:
        assert str(error).startswith("inline model 1:")


def test_inline_models_are_read_like_files_and_left_as_they_were(tmp_path):
    (tmp_path / "wren.yaml").write_text(RAYLLM)
    mapping = yaml.safe_load(RAYLLM)
    from_file = load(tmp_path / "wren.yaml")
    again = from_file.model_dump(mode="json", exclude_unset=True)
    assert all(load(item) == from_file for item in (RAYLLM, mapping, json.dumps(mapping), from_file, again))
    assert mapping == yaml.safe_load(RAYLLM)
    with pytest.raises(SetupError, match="inline model 2: must be a path"):
        load_models([RAYLLM, 7])


def check(path, *flags):
    return CliRunner().invoke(app, ["check", "--config-only", "--model", str(path), *flags])


def test_check_prints_what_it_translated(tmp_path):
    (tmp_path / "wren.yaml").write_text(AVIARY + "  num_workers: 4\n")
    printed = check(tmp_path).stdout
    assert "acme/wren: translated from Aviary 0.2" in printed
    assert "max_new_tokens is now max_tokens" in printed
    assert "num_workers is also on line 23; the last counts" in printed
    described = json.loads(check(tmp_path, "--json").stdout)["models"]["acme/wren"]
    assert described["dialect"] == "Aviary 0.2"
    assert described["config"]["scaling_config"]["num_workers"] == 4
    assert {"key": "engine_config.colour", "change": "is dropped: it had no effect"} in described[
        "translated"
    ]


def test_check_names_each_models_path_and_what_it_lacks(tiny, tmp_path):
    odd = edit_config(shutil.copytree(tiny, tmp_path / "odd"), hidden_act="relu")
    old = yaml.safe_load(RAYLLM)
    old["engine_config"]["hf_model_id"] = str(odd)
    command = Service(tmp_path)
    arguments = ["check", *command.model_arguments(tiny, old)]
    printed = command.command(*arguments)
    assert "  Path: native: llama\n  Tool calls: hermes, " in printed
    assert "  Reasoning: none known\nacme/wren: fits" in printed
    assert "  Path: transformers, because its activation is 'relu'\n  Lacks: quantization, LoRA" in printed
    models = command.report(*arguments)["models"]
    assert (models[tiny.name]["path"], models[tiny.name]["lacks"]) == ("native: llama", [])
    assert "speculation" in models["acme/wren"]["lacks"]


@needs_old_files
def test_the_original_files_pass_and_only_tensorrt_is_refused():
    results = {path: check(path) for path in DATA.glob("*-models/*.yaml")}
    assert len(results) >= 11
    [(path, refusal)] = [(path, result) for path, result in results.items() if result.exit_code]
    assert path.name.startswith("trtllm")
    assert "TensorRT" in refusal.stderr


def with_engine_kwargs(source="acme/wren", deployment=None, **given):
    loading = {"model_id": "wren", "model_source": str(source)}
    [config] = load_models(
        [{"model_loading_config": loading, "engine_kwargs": given, "deployment_config": deployment}]
    )
    return config


def test_what_people_put_in_engine_kwargs_loads():
    assert with_engine_kwargs(device="auto", use_v2_block_manager=True, task="auto") == with_engine_kwargs()
    assert with_engine_kwargs(device="cpu").scaling_config.num_gpus_per_worker == 0
    assert with_engine_kwargs(device="cuda").scaling_config.num_gpus_per_worker == 1
    assert with_engine_kwargs(data_parallel_size=2).autoscaling.first_replicas == 2
    scaled = with_engine_kwargs(
        deployment={"autoscaling_config": {"min_replicas": 2, "max_replicas": 3}}, data_parallel_size=2
    )
    assert (scaled.autoscaling.min_replicas, scaled.autoscaling.max_replicas) == (4, 6)


def test_a_task_that_the_checkpoint_cannot_do_is_refused(tiny):
    assert estimate_footprint(with_engine_kwargs(tiny, task="generate")).task == "chat"
    with pytest.raises(SetupError, match="task is embed, but this checkpoint can only generate"):
        estimate_footprint(with_engine_kwargs(tiny, task="embed"))
    with pytest.raises(SetupError, match=r"engine_kwargs\.task: reward is not supported"):
        with_engine_kwargs(task="reward")
