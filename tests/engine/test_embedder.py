"""Embedding models that are not as transformers expects them. tests/http has the ones that are."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from aviary.config.schema import ModelConfig
from aviary.engine.embedder import EmbeddingEngine
from aviary.engine.footprint import estimate_footprint
from aviary.engine.request import Job, Sampling
from aviary.errors import SetupError
from tests.support.checkpoints import MINILM, download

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
def folder(tmp_path):
    return shutil.copytree(download(MINILM), tmp_path / "model")


def config_of(folder, **init):
    return ModelConfig(engine_config={"model_id": "m", "hf_model_id": str(folder), "model_init_kwargs": init})


def embed(folder, **init):
    engine = EmbeddingEngine(config_of(folder, **init), folder, "cpu")
    engine.add("key", Job(prompt=(101, 13547, 102), sampling=Sampling(max_tokens=0)))
    [(_, delta)] = engine.step()
    return np.frombuffer(delta.embedding, "<f4")


def drop_tensors(folder, word):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if word not in name}, folder / "model.safetensors")


def add_own_code(folder, code):
    (folder / "mirror.py").write_text(code)
    classes = {"AutoConfig": "mirror.MirrorConfig", "AutoModel": "mirror.MirrorModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "mirror", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))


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
        estimate_footprint(config_of(folder))
    np.testing.assert_allclose(embed(folder, trust_remote_code=True), -plain, atol=1e-6)


def test_a_model_that_cannot_run_fails_at_its_start(folder):
    add_own_code(folder, OWN_CODE.replace("attention_mask):", "pictures):"))
    with pytest.raises(SetupError, match="cannot embed a text"):
        embed(folder, trust_remote_code=True)
