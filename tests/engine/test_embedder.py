"""Embedding models that are not as transformers expects them. tests/http has the ones that are."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from aviary.config.schema import ModelConfig
from aviary.engine.embedder import EmbeddingEngine
from aviary.errors import SetupError
from tests.support.checkpoints import MINILM, download
from tests.support.engines import footprint_of, job, model_file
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


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    return shutil.copytree(download(MINILM), tmp_path / "model")


def embed(folder, **init):
    engine = EmbeddingEngine(ModelConfig.model_validate(model_file(folder, init=init)), folder, "cpu")
    engine.add("key", job([101, 13547, 102], 0))
    [(_, delta)] = engine.step()
    return np.frombuffer(delta.embedding, "<f4")


def drop_tensors(folder, word):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if word not in name}, folder / "model.safetensors")


def add_own_code(folder, code):
    (folder / "mirror.py").write_text(code)
    classes = {"AutoConfig": "mirror.MirrorConfig", "AutoModel": "mirror.MirrorModel"}
    edit_config(folder, model_type="mirror", auto_map=classes)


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
