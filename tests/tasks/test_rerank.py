import json
import math

import cohere
import pytest
from langchain_cohere import CohereRerank
from langchain_core.documents import Document
from sentence_transformers import CrossEncoder

from tests.support.checkpoints import RERANKER, download
from tests.support.service import eventually
from tests.tasks.watching import is_idle, leaving_at_work, peak_growth

QUERY = "Which bird hunts at night?"
DOCUMENTS = ["Wrens sing at dawn.", "Owls hunt after dark.", "The river is wide. " * 200]


@pytest.fixture(scope="module")
def library():
    return CrossEncoder(str(download(RERANKER)), device="cpu")


@pytest.fixture(scope="module")
def scores(library):
    return library.predict([(QUERY, each) for each in DOCUMENTS]).tolist()


def test_cohere_s_clients_and_langchain(service, scores):
    url = f"http://127.0.0.1:{service.port}"
    first, second = (
        kind("none", base_url=url)
        .rerank(model="ranker", query=QUERY, documents=DOCUMENTS, top_n=top_n)
        .results
        for kind, top_n in ((cohere.Client, 2), (cohere.ClientV2, 0))
    )
    assert ([each.index for each in first], [each.index for each in second]) == ([1, 0], [1, 0, 2])
    assert [each.relevance_score for each in first] == pytest.approx(scores[1::-1], abs=0.05)
    chances = [1 / (1 + math.exp(-scores[each.index])) for each in second]
    assert [each.relevance_score for each in second] == pytest.approx(chances, rel=0.05)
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


def rerank(service, query=QUERY, **fields):
    return service.api().http.post("/v1/rerank", json={"model": "ranker", "query": query} | fields)


def test_the_answer_says_how_many_documents_were_cut(service):
    cut, whole = rerank(service, documents=DOCUMENTS), rerank(service, documents=DOCUMENTS[:2])
    assert (cut.json()["truncated_documents"], cut.headers["x-aviary-truncated"]) == (1, "1")
    assert whole.json()["truncated_documents"] == 0 and "x-aviary-truncated" not in whole.headers
    assert rerank(service, documents=DOCUMENTS, max_tokens_per_doc=3).json()["truncated_documents"] == 3
    assert rerank(service, "owl " * 600, documents=DOCUMENTS).json()["truncated_documents"] == 3
    assert rerank(service, documents=[" " * 99_000 + "owl"]).json()["truncated_documents"] == 1


@pytest.mark.parametrize(
    ("query", "document"), [(12_500, 12_500), (300, 400), (400, 300), (400, 20), (20, 600)]
)
def test_a_long_pair_is_cut_as_the_library_cuts_it_and_costs_what_is_kept(service, library, query, document):
    query, document = "owl " * query, "hen " * document
    with peak_growth(service) as growth:
        answer = rerank(service, query, documents=[document]).json()
    wanted = library.predict([(query[:2800], document[:2800])])
    assert answer["results"][0]["relevance_score"] == pytest.approx(wanted[0], abs=0.05)
    assert (
        answer["usage"]["prompt_tokens"] == min(len(query + document) // 4 + 3, 512) and growth.megabytes < 50
    )


def test_a_huge_query_is_read_once_and_a_client_that_leaves_stops_the_work(service):
    body = {"model": "ranker", "query": "owl " * 2_000_000, "documents": ["hen " * 300] * 1900}
    with peak_growth(service) as growth, leaving_at_work(service, "ranker", "/v1/rerank", json=body):
        pass
    eventually(lambda: is_idle(service, "ranker"), 10)
    assert growth.megabytes < 250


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
