"""`aviary.LLM` and `aviary batch` on vLLM. Each start tries something else too."""

import json
import shutil

import psutil
import pytest

import aviary
from tests.batch.test_jobs import Command
from tests.support.checkpoints import download
from tests.support.engines import reference_greedy, tokenizer_of
from tests.support.seeing import asking, picture
from tests.support.service import eventually, is_running
from tests.vllm_runner.support import VARIABLES, needs_vllm, on_vllm

pytestmark = [needs_vllm, pytest.mark.slow]

EXACT = {"init": {"dtype": "float32"}, "runtime_env": {"env_vars": VARIABLES}}


def test_a_batch_job_speculates_on_a_family_that_only_vllm_knows(tmp_path, tiny):
    folder = shutil.copytree(tiny, tmp_path / "coder")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "internlm3", "architectures": ["InternLM3ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "shape.Shape"}}))
    (folder / "shape.py").write_text(  # It brings a config's class, and no code for the model.
        "from transformers import LlamaConfig\nclass Shape(LlamaConfig):\n    model_type = 'internlm3'\n"
    )
    prompts = ["The owl", "A wren and a lark sang", "The heron stood"]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    trusting = EXACT | {
        "init": {"dtype": "float32", "trust_remote_code": True},
        "speculation": {"method": "ngram"},
    }
    Command(tmp_path, on_vllm(folder, **trusting), {"HF_MODULES_CACHE": str(tmp_path / "code")}).run(
        "--temperature", "0", "--max-tokens", "8"
    )
    tokenizer = tokenizer_of(tiny)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["generated_text"] for row in rows] == [
        tokenizer.vocabulary.decode(reference_greedy(tiny, list(tokenizer.encode(each)), 8))
        for each in prompts
    ]


def test_llm_shows_images_as_the_native_engine_does_and_leaves_no_process(tmp_path):
    def ask(llm):
        [result] = llm.chat([chat], temperature=0, max_tokens=6, logprobs=0, progress=False)
        return result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].logprobs

    folder = shutil.copytree(download("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "eye")
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"size": {"longest_edge": 512}}))  # One tile for each image.
    chat = [
        asking(picture(0)),
        {"role": "assistant", "content": "A wall, and no <image> tag."},
        asking(picture(1, (24, 56))),
    ]
    with aviary.LLM(folder, dtype="float32") as llm:
        prompt, tokens, logprobs = ask(llm)
    before = set(psutil.Process().children(recursive=True))
    with aviary.LLM(on_vllm(folder, **EXACT)) as llm:
        processes = set(psutil.Process().children(recursive=True)) - before
        assert ask(llm) == (prompt, tokens, pytest.approx(logprobs, abs=0.02))
    eventually(lambda: not any(is_running(each.pid) for each in processes), 20)
