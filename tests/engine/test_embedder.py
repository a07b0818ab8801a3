"""Embedding models with unusual settings, tensors or code. tests/http has the plain one."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from aviary.config.schema import ModelConfig
from aviary.engine.inputs.processor import InputProcessor
from aviary.engine.request import Request
from aviary.engine.runners.pooling import PoolingEngine
from aviary.errors import SetupError
from tests.support.checkpoints import MINILM, download
from tests.support.engines import footprint_of, model_file, run
from tests.support.families import edit_config

OWN_CODE = """
from transformers import BertConfig, BertModel

class MirrorConfig(BertConfig):
    model_type = "mirror"

class MirrorModel(BertModel):
    config_class = MirrorConfig

    def forward(self, input_ids, attention_mask):
        return (-super().forward(input_ids=input_ids, attention_mask=attention_mask)[0],)
"""

TEXTS = ("The Owl hunts at NIGHT.", "a", "", "Wrens [SEP] ΟΔΟΣ", "The heron stood in the river. " * 5)
PROMPTED = {
    "config_sentence_transformers.json": {
        "prompts": {"query": "Find birds: "},
        "default_prompt_name": "query",
    }
}
PROMPT_UNPOOLED = PROMPTED | {"1_Pooling/config.json": {"include_prompt": False}}
SETTINGS = {
    "a default prompt": PROMPTED,
    "a prompt that is not pooled": PROMPT_UNPOOLED,
    "lower case": {
        "sentence_bert_config.json": {"do_lower_case": True},
        "tokenizer_config.json": {"do_lower_case": False},
    },
    "a shortened vector": {"config_sentence_transformers.json": {"truncate_dim": 64}},
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    return shutil.copytree(download(MINILM), tmp_path / "model")


def embed(folder, prompts=("owl",), **init):
    config = ModelConfig.model_validate(model_file(folder, init={"dtype": "float32"} | init))
    engine = PoolingEngine(config, folder, "cpu")
    jobs = InputProcessor(config, folder).prepare(Request(task="embed", prompts=prompts), engine.limits).jobs
    return np.array([np.frombuffer(whole.embedding, "<f4") for whole in run(engine, *jobs)])


def amend(folder, changes):
    for name, settings in changes.items():
        before = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        (folder / name).write_text(json.dumps(before | settings))


def drop_tensors(folder, word):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if word not in name}, folder / "model.safetensors")


def add_own_code(folder, code):
    (folder / "mirror.py").write_text(code)
    classes = {"AutoConfig": "mirror.MirrorConfig", "AutoModel": "mirror.MirrorModel"}
    edit_config(folder, model_type="mirror", auto_map=classes)


@pytest.mark.parametrize("changes", SETTINGS.values(), ids=SETTINGS)
def test_a_checkpoints_settings_mean_what_they_do_to_sentence_transformers(folder, changes):
    from sentence_transformers import SentenceTransformer

    amend(folder, changes)
    expected = SentenceTransformer(str(folder), device="cpu").encode(list(TEXTS))
    np.testing.assert_allclose(embed(folder, TEXTS), expected, atol=1e-5)


def test_token_ids_get_no_prompt(folder):
    plain = embed(folder)
    amend(folder, PROMPT_UNPOOLED)
    np.testing.assert_array_equal(embed(folder, [(101, 13547, 102)]), plain)


def test_a_folder_that_the_library_saves_keeps_its_length(folder, tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    model.save(str(saved := tmp_path / "saved"), create_model_card=False)
    assert footprint_of(saved).limits.max_input == model.max_seq_length == 256
    np.testing.assert_allclose(embed(saved, TEXTS), model.encode(list(TEXTS)), atol=1e-5)


def test_a_model_whose_inputs_are_messages_is_refused(folder):
    amend(folder, {"sentence_bert_config.json": {"modality_config": {"text": {}, "message": {}}}})
    with pytest.raises(SetupError, match="chat template"):
        footprint_of(folder)


def test_a_missing_tensor_is_refused_unless_it_is_never_used(folder):
    whole = embed(folder)
    drop_tensors(folder, "pooler")
    np.testing.assert_array_equal(embed(folder), whole)
    drop_tensors(folder, "layer.3.output.dense")
    with pytest.raises(SetupError, match=r"no tensor encoder\.layer\.3\.output"):
        embed(folder)


def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(folder):
    plain = embed(folder)
    add_own_code(folder, OWN_CODE)
    with pytest.raises(SetupError, match="trust_remote_code"):
        footprint_of(folder)
    np.testing.assert_allclose(embed(folder, trust_remote_code=True), -plain, atol=1e-6)


def test_a_model_that_cannot_run_fails_at_its_start(folder):
    add_own_code(folder, OWN_CODE.replace("attention_mask):", "pictures):"))
    with pytest.raises(SetupError, match="cannot embed a text"):
        embed(folder, trust_remote_code=True)


def test_live_inputs_go_before_a_batchs_and_a_small_request_passes_a_large_one(folder):
    config = ModelConfig.model_validate(model_file(folder))
    engine = PoolingEngine(config, folder, "cpu")
    [job] = (
        InputProcessor(config, folder).prepare(Request(task="embed", prompts=("owl",)), engine.limits).jobs
    )
    for index in range(320):
        engine.add(("batch", index), replace(job, background=True), index)
        engine.add(("large", index), job, index)
    engine.add(("small", 0), job)
    steps = [{name for (name, _), _ in engine.step()} for _ in range(7)]
    assert steps == [{"large", "small"}, *[{"large"}] * 5, {"batch"}]
