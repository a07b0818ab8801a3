"""The real granite-3.1-1b-a400m-instruct, a mixture of experts. Only `make test-granite` runs this."""

import pickle
import subprocess
import sys

import gguf
import pytest
import torch
from safetensors.torch import save_file

from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.weights.gguf.folder import gguf_folder
from tests.support.checkpoints import download
from tests.support.engines import NATIVE, all_logits, model_file, reference_model, tokenizer_of
from tests.support.ggufs import LLAMA_CPP, quantize
from tests.support.local import ThreadBackend, serving
from tests.support.paths import ROOT
from tests.support.wire import Api

pytestmark = pytest.mark.timeout(1800)

TEXT = (ROOT / "LICENSE").read_text()[:3000] + (ROOT / "docs/architecture.md").read_text()[1000:5000]


@pytest.fixture(scope="module")
def granite():
    return download("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.fixture(scope="module")
def q4(granite, tmp_path_factory):
    whole = tmp_path_factory.mktemp("granite") / "model.gguf"
    converter = [sys.executable, LLAMA_CPP / "convert_hf_to_gguf.py"]
    subprocess.run(
        [*converter, granite, "--outtype", "bf16", "--outfile", whole], check=True, capture_output=True
    )
    rounded = quantize(whole, "Q4_K_M")
    whole.unlink()
    return rounded


def test_float32_matches_transformers_on_one_rank_and_on_two(granite, tmp_path):
    tokens = list(tokenizer_of(granite).encode(TEXT[3000:])[:200])
    expected = reference_model.__wrapped__(granite)(torch.tensor([tokens])).logits[0]
    one = all_logits(granite, ReferenceKernels(torch.float32), tokens)
    (tmp_path / "cases").write_bytes(pickle.dumps({"granite": (granite, "torch", {"tokens": tokens})}))
    command = [sys.executable, "-m", "tests.engine.test_ranks", tmp_path]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("OMP_NUM_THREADS", "1")
        ranks = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    for logits in (one, torch.load(tmp_path / "results-0")["granite"]):
        print(f"Largest difference in a logit: {(logits - expected).abs().max():.2g}")
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        assert torch.equal(logits.argmax(1), expected.argmax(1))


def dequantized(path, original, folder):
    """Return transformers' checkpoint of the weights that the gguf package reads, with no code of ours."""
    stored = {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type))
        for each in gguf.GGUFReader(path).tensors
    }
    weights = {"embed_tokens": stored["token_embd.weight"], "norm": stored["output_norm.weight"]}
    for layer in range(24):
        own = {name.split(".")[2]: each for name, each in stored.items() if name.startswith(f"blk.{layer}.")}
        queries, keys = (
            own[f"attn_{each}"].unflatten(0, (-1, 32, 2)).transpose(1, 2).flatten(0, 2) for each in "qk"
        )
        modules = {
            "input_layernorm": own["attn_norm"],
            "post_attention_layernorm": own["ffn_norm"],
            "self_attn.q_proj": queries,
            "self_attn.k_proj": keys,
            "self_attn.v_proj": own["attn_v"],
            "self_attn.o_proj": own["attn_output"],
            "block_sparse_moe.router.layer": own["ffn_gate_inp"],
            "block_sparse_moe.input_linear": torch.cat([own["ffn_gate_exps"], own["ffn_up_exps"]], 1),
            "block_sparse_moe.output_linear": own["ffn_down_exps"],
        }
        weights |= {f"layers.{layer}.{name}": each for name, each in modules.items()}
    save_file(
        {f"model.{name}.weight": each.contiguous() for name, each in weights.items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_bytes((original / "config.json").read_bytes())
    return folder


def test_the_q4_k_m_file_s_perplexity_is_within_a_hundredth_of_its_dequantized_weights(granite, q4, tmp_path):
    folder, tokens = gguf_folder(q4), list(tokenizer_of(granite).encode(TEXT))
    prose = " ".join(TEXT.split())  # The file names a pre-tokenizer that parts indents from digits otherwise.
    assert tokenizer_of(folder).encode(prose) == tokenizer_of(granite).encode(prose)
    theirs = reference_model.__wrapped__(dequantized(q4, granite, tmp_path))(torch.tensor([tokens])).logits[0]
    (tmp_path / "model.safetensors").unlink()
    ours = all_logits(folder, NativeKernels(NATIVE[0], 2), tokens, chunk=256)
    expected, found = (
        float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])).exp())
        for logits in (theirs, ours)
    )
    print(f"Perplexity over {len(tokens)} tokens: {found:.3f}, and dequantized {expected:.3f}")
    assert found == pytest.approx(expected, rel=0.01)


def test_both_forms_chat_and_call_a_tool(granite, q4):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [
        {
            "type": "function",
            "function": {"name": "weather", "description": "The weather in a city.", "parameters": city},
        }
    ]
    with serving(ThreadBackend(model_file(granite, "plain"), model_file(q4, "q4"))) as url:
        for api in (Api(url, "plain"), Api(url, "q4")):
            [choice] = api.chat("What is the capital of France?", temperature=0, max_tokens=99)["choices"]
            assert ("Paris" in choice["message"]["content"], choice["finish_reason"]) == (True, "stop")
            message = api.message(
                "What is the weather in Oslo?", tools=tools, tool_choice="required", temperature=0
            )
            assert "Oslo" in message["tool_calls"][0]["function"]["arguments"]
