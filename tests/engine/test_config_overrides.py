"""vLLM's --hf-overrides changes a checkpoint's settings as an edit of its config.json would."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from aviary.config.overrides import override, split_arguments
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.weights.fetch import fetch
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.wire import Api

YARN = {"factor": 4.0, "original_max_position_embeddings": 2048}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AVIARY_CACHE", str(tmp_path / "cache"))


def with_flags(folder, *flags):
    config = ModelConfig.model_validate(model_file(folder, init={"dtype": "float32"}))
    return override(config, split_arguments(flags)[1], {})[0]


@pytest.mark.parametrize(
    ("is_older", "flags"),
    [
        (False, ["--hf-overrides", json.dumps({"rope_scaling": {"type": "yarn"} | YARN})]),
        (True, ["--hf-overrides", json.dumps({"rope_parameters": {"rope_type": "yarn"} | YARN})]),
        (False, ["--rope-scaling", json.dumps({"rope_type": "yarn"} | YARN)]),
    ],
)
def test_yarn_lengthens_the_context_and_gives_transformers_scores(tiny, tmp_path, is_older, flags):
    folder = shutil.copytree(tiny, tmp_path / "own")
    settings = json.loads((folder / "config.json").read_text())
    rope = settings["rope_parameters"] | {"rope_type": "yarn"} | YARN
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, rope_parameters=rope)
    if is_older:
        settings["rope_theta"] = settings.pop("rope_parameters")["rope_theta"]
        (folder / "config.json").write_text(json.dumps(settings))
    prompt = list(range(20, 220))
    with serving(ThreadBackend(with_flags(folder, *flags).model_dump(exclude_unset=True))) as url:
        api = Api(url, "tiny")
        assert api.get("/v1/models/tiny")["context_length"] == 8192
        scores = api.complete(prompt, echo=True, logprobs=0, max_tokens=0)["choices"][0]["logprobs"]
    with torch.no_grad():
        wanted = reference(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(199), prompt[1:]]
    assert scores["token_logprobs"][1:] == pytest.approx(wanted.tolist(), abs=1e-3)
    assert json.loads((folder / "config.json").read_text()) == settings


@pytest.mark.parametrize(
    ("key", "words"), [("rope_scalling", "Check its spelling"), ("auto_map", "cannot set")]
)
def test_a_key_that_would_do_nothing_or_run_code_is_refused(tiny, key, words):
    with pytest.raises(SetupError, match=words):
        fetch(with_flags(tiny, f"--hf-overrides.{key}=1").engine_config, weights=False)
