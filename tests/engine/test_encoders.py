"""Embedders and rerankers on Aviary's kernels, against sentence-transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import aviary
from aviary.errors import InvalidRequest, SetupError
from aviary.modeling.pretrained.rerank_spec import QWEN_INSTRUCTION, QWEN_PROMPT
from tests.support.checkpoints import MINILM, download, make_tiny, perturb
from tests.support.engines import NATIVE, footprint_of, model_file, reference_logits, tokenizer_of
from tests.support.families import edit_config
from tests.support.local import ThreadBackend, serving
from tests.support.wire import Api

TEXTS = [
    "The owl hunts at night.",
    "a",
    "The heron stood in the shallow water and waited. " * 9,
    "wren " * 400,
]
_BERT = {"num_key_value_heads": ..., "max_position_embeddings": 130, "pad_token_id": 0}
SHAPES = {
    "bert": _BERT,
    "xlm-roberta": _BERT | {"type_vocab_size": 1},
    "qwen3": {"head_dim": 16, "pad_token_id": 0},
    "electra": _BERT,
}


def make_encoder(folder, kind, auto=transformers.AutoModel, **more):
    make_tiny(folder, model_type=kind, added=["yes", "no"], **SHAPES[kind] | more)
    torch.manual_seed(0)
    perturb(model := auto.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.bfloat16))
    model.save_pretrained(folder)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (kind in ("bert", "electra"))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, model_max_length=128, model_input_names=inputs
    )
    tokenizer.chat_template = None
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return folder


def cosines(first, second):
    return torch.cosine_similarity(torch.tensor(np.array(first)), torch.tensor(np.array(second))).numpy()


@pytest.mark.parametrize("kind", SHAPES)
def test_embeddings_with_dense_layers_prompts_and_truncation(tmp_path, monkeypatch, kind):
    first = modules.Transformer(
        str(make_encoder(tmp_path / "plain", kind)), model_kwargs={"dtype": torch.float32}
    )
    steps = [
        first,
        modules.Pooling(96, "lasttoken" if kind == "qwen3" else "mean"),
        modules.Dense(96, 40),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=steps, prompts={"query": "Find: ", "passage": "Here: "}, device="cpu")
    model.save(str(folder := tmp_path / "whole"))
    assert footprint_of(folder).path.startswith("transformers" if kind == "electra" else "native")
    file = model_file(folder, truncate_prompt_tokens=-1, policy={"max_batch_prefill_tokens": 100})
    with aviary.LLM(file) as llm:
        assert cosines(together := llm.embed(TEXTS), model.encode(TEXTS)).min() > 0.999
        assert kind == "electra" or np.allclose(llm.embed(TEXTS[2]), together[2], atol=1e-6)
    monkeypatch.setenv("AVIARY_KERNELS", "torch")
    with aviary.LLM(file, dtype="float32") as llm:
        for given, name in ((None, None), ("query", "query"), ("search_document", "passage")):
            np.testing.assert_allclose(
                llm.embed(TEXTS, input_type=given), model.encode(TEXTS, prompt_name=name), atol=2e-5
            )
        with pytest.raises(InvalidRequest, match="input_type must be one of: query, document"):
            llm.embed("owl", input_type="auk")


def test_minilm_in_int8_and_cut_on_request():
    expected = SentenceTransformer(str(download(MINILM)), device="cpu").encode(TEXTS)
    with aviary.LLM(MINILM, quantize="int8") as llm:
        assert cosines(llm.embed(TEXTS, truncate_prompt_tokens=-1), expected).min() > 0.998
        assert llm.embed(TEXTS[0], truncate_prompt_tokens=4) == llm.embed("The owl")
        with pytest.raises(InvalidRequest, match=r"input\[3\]"):
            llm.embed(TEXTS)
    assert footprint_of(download(MINILM)).path == "native: bert, as an embedding model" or not NATIVE


@pytest.mark.parametrize("kind", SHAPES)
def test_classifiers_rerank_as_cross_encoder_does(tmp_path, monkeypatch, kind):
    folder = make_encoder(tmp_path, kind, transformers.AutoModelForSequenceClassification, num_labels=1)
    model, query = (
        CrossEncoder(str(folder), device="cpu", model_kwargs={"dtype": torch.float32}),
        "Who waits? " * 30,
    )
    with aviary.LLM(folder) as llm:
        np.testing.assert_allclose(
            llm.rerank("Who?", TEXTS), model.predict([("Who?", text) for text in TEXTS]), atol=0.02
        )
    monkeypatch.setenv("AVIARY_KERNELS", "torch")
    with aviary.LLM(folder, dtype="float32") as llm:
        np.testing.assert_allclose(
            llm.rerank(query, TEXTS), model.predict([(query, text) for text in TEXTS]), atol=1e-5
        )


def test_a_language_model_reranks_by_its_yes_and_no(tmp_path):
    folder = make_tiny(tmp_path / "qwen", model_type="qwen3", head_dim=16, added=["yes", "no"])
    tokenizer, expected = tokenizer_of(folder), []
    for document in TEXTS[:2]:
        text = QWEN_PROMPT.format(instruction=QWEN_INSTRUCTION, query="Who {document}?", document=document)
        logits = reference_logits(folder, tokenizer.encode(text, add_special_tokens=False))[-1]
        expected.append(
            float(logits[[tokenizer.added_tokens["yes"], tokenizer.added_tokens["no"]]].softmax(0)[0])
        )
    with aviary.LLM(model_file(folder, task="rerank"), dtype="float32") as llm:
        assert llm.rerank("Who {document}?", TEXTS[:2]) == pytest.approx(expected, abs=1e-4)
        assert llm.rerank("Who?", ["owl " * 9000]) != llm.rerank(
            "Who?", ["owl " * 9000], instruction="Find birds"
        )
    with pytest.raises(SetupError, match="only a native family"):
        footprint_of(edit_config(shutil.copytree(folder, tmp_path / "odd"), hidden_act="relu"), task="rerank")


def test_a_matryoshka_model_is_cut_to_its_dimensions_and_says_how_many_inputs_were_cut(tmp_path):
    folder = shutil.copytree(download(MINILM), tmp_path / "model")
    edit_config(folder, is_matryoshka=True)
    with serving(ThreadBackend(model_file(folder))) as url:
        api = Api(url, "tiny")
        whole, short = (api.post("/v1/embeddings", input="owl", dimensions=size) for size in (384, 64))
        start = np.array(whole["data"][0]["embedding"][:64])
        np.testing.assert_allclose(short["data"][0]["embedding"], start / np.linalg.norm(start), atol=1e-6)
        assert (
            "at most 384" in api.post("/v1/embeddings", 400, input="owl", dimensions=385)["error"]["message"]
        )
        cut = api.send("/v1/embeddings", input=["owl " * 300, "owl", "owl " * 254], truncate_prompt_tokens=-1)
        assert cut.headers["x-aviary-truncated"] == "1"
