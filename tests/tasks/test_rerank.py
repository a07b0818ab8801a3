import json

import cohere
import pytest
from langchain_cohere import CohereRerank
from langchain_core.documents import Document
from sentence_transformers import CrossEncoder

from tests.support.checkpoints import RERANKER, download
from tests.support.service import eventually

QUERY = "Which bird hunts at night?"
DOCUMENTS = ["Wrens sing at dawn.", "Owls hunt after dark.", "The river is wide. " * 200]


@pytest.fixture(scope="module")
def scores():
    return (
        CrossEncoder(str(download(RERANKER)), device="cpu")
        .predict([(QUERY, each) for each in DOCUMENTS])
        .tolist()
    )


def test_cohere_s_clients_and_langchain(service, scores):
    url, best = (
        f"http://127.0.0.1:{service.port}",
        [(1, pytest.approx(scores[1], abs=0.05)), (0, pytest.approx(scores[0], abs=0.05))],
    )
    for client in (cohere.Client("none", base_url=url), cohere.ClientV2("none", base_url=url)):
        results = client.rerank(model="ranker", query=QUERY, documents=DOCUMENTS, top_n=2).results
        assert [(each.index, each.relevance_score) for each in results] == best
    reranker = CohereRerank(model="ranker", cohere_api_key="none", base_url=url, top_n=1)
    assert [
        each.page_content for each in reranker.compress_documents(list(map(Document, DOCUMENTS)), QUERY)
    ] == [DOCUMENTS[1]]


def test_jina_s_form_vllm_s_score_and_a_batch(service, scores):
    http, client = service.api().http, service.client()
    scored = http.post("/v1/score", json={"model": "ranker", "text_1": QUERY, "text_2": DOCUMENTS}).json()
    assert [each["score"] for each in scored["data"]] == pytest.approx(scores, abs=0.05)
    body = {"model": "ranker", "query": QUERY, "documents": [{"text": each} for each in DOCUMENTS]}
    ranked = http.post("/v1/rerank", json=body).json()
    assert (ranked["results"][0]["document"], ranked["usage"]) == ({"text": DOCUMENTS[1]}, scored["usage"])
    row = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/rerank", "body": body})
    file = client.files.create(file=("in.jsonl", row.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/rerank", completion_window="24h")
    output = eventually(lambda: client.batches.retrieve(batch.id).output_file_id)
    results = json.loads(client.files.content(output).text)["response"]["body"]["results"]
    wanted = [each["relevance_score"] for each in ranked["results"]]
    assert [each["relevance_score"] for each in results] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("rerank", {"query": "a", "documents": []}, "documents"),
        ("rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents[0] must be a text"),
        ("rerank", {"query": "a", "documents": ["b"], "model": "eye"}, "eye cannot rerank"),
        ("score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "one for each"),
        ("embeddings", {"input": "a"}, "Use it with /v1/rerank"),
    ],
)
def test_mistakes_are_named(service, path, body, words):
    response = service.api().http.post(f"/v1/{path}", json={"model": "ranker"} | body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]
