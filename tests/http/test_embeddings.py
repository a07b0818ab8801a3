from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.checkpoints import MINILM, download

TEXTS = ["The owl hunts at night.", "a", "Ünïcödé 鸚鵡 🦜", "The heron stood in the river. " * 30]


@pytest.fixture(scope="module")
def expected():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(download(MINILM)), device="cpu").encode(TEXTS)


def test_floats_and_base64_match_sentence_transformers(service, api, expected):
    floats = api.post("/v1/embeddings", model=MINILM, input=TEXTS)
    np.testing.assert_allclose([entry["embedding"] for entry in floats["data"]], expected, atol=1e-5)
    decoded = service.client().embeddings.create(model=MINILM, input=TEXTS)  # The SDK asks for base64.
    np.testing.assert_allclose([entry.embedding for entry in decoded.data], expected, atol=1e-5)
    assert decoded.usage.prompt_tokens == floats["usage"]["prompt_tokens"] > 200


def test_requests_that_share_a_batch_get_their_own_vectors(api, expected):
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda text: api.post("/v1/embeddings", model=MINILM, input=text), TEXTS * 4)
        np.testing.assert_allclose(
            [each["data"][0]["embedding"] for each in answers], [*expected] * 4, atol=1e-5
        )


def test_a_response_may_pass_4_mib(api):
    response = api.send("/v1/embeddings", model=MINILM, input=["owl"] * 700)
    assert len(response.content) > 4 << 20
    assert len(response.json()["data"]) == 700


def test_mistakes_are_named(api):
    assert (
        api.post("/v1/embeddings", 400, model=MINILM, input="owl " * 300)["error"]["code"]
        == "context_length_exceeded"
    )
    assert (
        api.post("/v1/embeddings", 400, model=MINILM, input="a", dimensions=8)["error"]["param"]
        == "dimensions"
    )
    assert "/v1/completions" in api.post("/v1/embeddings", 400, input="owl")["error"]["message"]
    assert "/v1/embeddings" in api.chat("owl", 400, model=MINILM)["error"]["message"]


def test_the_input_that_is_too_long_is_named(api):
    inputs = ["owl"] * 500
    inputs[317] = "owl " * 300
    assert "input[317] has" in api.post("/v1/embeddings", 400, model=MINILM, input=inputs)["error"]["message"]


def test_another_tokenizers_ids_get_advice(service, api):
    advice = "check_embedding_ctx_length=False"
    assert advice in api.post("/v1/embeddings", 400, model=MINILM, input=[[67474]])["error"]["message"]
    assert (
        advice in api.send("/v1/embeddings", model=MINILM, input=[[2000, 3000]]).headers["x-aviary-warning"]
    )
    assert advice in service.output
    assert (
        "x-aviary-warning" not in api.send("/v1/embeddings", model=MINILM, input=[[101, 3000, 102]]).headers
    )
