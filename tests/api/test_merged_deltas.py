"""Under load, several tokens come in one delta. Every protocol's answer is the same however they are merged.

The tokens are dictated, and go through the engine's own detokenizer and stop conditions.
"""

import json
from itertools import groupby
from types import SimpleNamespace

import pytest

from aviary.api.jetstream.orchestrator import Orchestrator
from aviary.api.jetstream.stubs import DecodeRequest
from aviary.config.service import ServiceConfig
from aviary.engine.outputs.answer import RemoteAnswer, join_parts
from aviary.engine.outputs.completion import Completion, Score
from aviary.engine.request import TokenCounts
from aviary.remote.openai_answers import GenerationReader
from aviary.remote.outgoing import Outgoing
from tests.agentic.test_resuming import ANSWER, FUNCTION, PROTOCOLS, SCHEMA
from tests.support.engines import model_file, tokenizer_of
from tests.support.local import ThreadBackend, serving, shared_loop
from tests.support.script import TEMPLATE, call
from tests.support.streams import read_events
from tests.support.templates import with_template
from tests.support.wire import Api, user

HALF = "鷺".encode()[:2]
# Each is a list of texts to tokenize and of raw bytes, and is followed by an end token.
ANSWERS = {
    "half a character": ["Hé ", HALF],
    "half, then special": ["Hé ", HALF, "<|im_start|>"],
    "reasoning": ["<think>H", HALF, "m.</think>\n\nIt is a 鷺, or <not>. "],
    "text around a call": [f"<think>Hm.</think>I look. {call('weather', city='Åre')} Done."],
    "reasoning and a call": [f"<think>Hm.</think>{call('weather', city='Oslo')}"],
    "a call": [call("weather", city="Oslo")],
    "a stop": ["One, ST two STOP three"],
}
SIZES = (2, 5, 1000)  # Tokens in a delta.

_TOOLS = [{"type": "function", "function": FUNCTION}]
_CHAT = {"messages": user("Hi"), "tools": _TOOLS, "stop": "STOP"}
_PLAIN = {"prompt": "Hi", "stop": "STOP", "max_tokens": 200}
_OLLAMA = {"logprobs": True, "options": {"stop": ["STOP"]}}
REQUESTS = {
    "chat": ("/v1/chat/completions", _CHAT),
    "scored chat": ("/v1/chat/completions", _CHAT | {"logprobs": True, "top_logprobs": 1}),
    "completions": ("/v1/completions", _PLAIN | {"logprobs": 1}),
    "fim": ("/v1/fim/completions", _PLAIN | {"suffix": "Ho"}),
    "responses": ("/v1/responses", PROTOCOLS["responses"][1] | {"top_logprobs": 1, "stop": "STOP"}),
    "messages": (
        "/v1/messages",
        {
            "messages": user("Hi"),
            "max_tokens": 200,
            "tools": [{"name": "weather", "input_schema": SCHEMA}],
            "stop_sequences": ["STOP"],
        },
    ),
    "ollama chat": ("/api/chat", _OLLAMA | {"messages": user("Hi"), "tools": _TOOLS}),
    "ollama raw": ("/api/generate", _OLLAMA | {"prompt": "Hi", "raw": True}),
    "tgi": (
        "/",
        {"model": None, "inputs": "Hi", "parameters": {"details": True, "top_n_tokens": 1, "stop": ["STOP"]}},
    ),
}


class Dictated(ThreadBackend):
    """Answers with the tokens of `says`, `size` of them in each delta."""

    def __init__(self, folder):
        super().__init__(model_file(folder))
        self._tokenizer, self.size = tokenizer_of(folder), 1

    def says(self, *pieces):
        vocabulary, self._tokens = self._tokenizer.vocabulary, []
        for piece in pieces:
            if isinstance(piece, str):
                self._tokens += self._tokenizer.encode(piece, add_special_tokens=False)
            else:
                self._tokens += [vocabulary.pieces.index(bytes([byte])) for byte in piece]
        self._tokens.append(min(vocabulary.end_tokens))

    async def start(self, model, request):
        prepared = self.replicas[model].client.prepare(request)
        return SimpleNamespace(
            prepared=prepared, replica="", counts=None, deltas=lambda: self._deltas(prepared), close=tuple
        )

    async def _deltas(self, prepared):
        running = dict(enumerate(Completion(job, self._tokenizer.vocabulary, None) for job in prepared.jobs))
        for count, token in enumerate(self._tokens, 1):
            for index, completion in list(running.items()):
                wanted = completion.job.sampling.logprobs
                completion.accept(
                    token, None if wanted is None else Score(-count, dict.fromkeys([11] * wanted, -1))
                )
                if completion.is_over:
                    del running[index]
                if completion.is_over or count % self.size == 0:
                    yield index, completion.take_delta()


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    return Dictated(with_template(tmp_path_factory.mktemp("dictated"), TEMPLATE))


@pytest.fixture(scope="module")
def api(backend):
    with serving(backend) as url:
        yield Api(url, "tiny")


# Fields whose texts come in pieces.
_PIECES = {
    "text",
    "content",
    "reasoning_content",
    "thinking",
    "response",
    "delta",
    "partial_json",
    "arguments",
}
_VARYING = ("id", "item_id", "call_id", "sequence_number", "created", "_at", "_duration")


def steady(node):
    """Return JSON without the ids, times and event numbers. A token's id stays."""
    if isinstance(node, list):
        return list(map(steady, node))
    if not isinstance(node, dict):
        return node
    return {
        key: steady(value) for key, value in node.items() if "logprob" in node or not key.endswith(_VARYING)
    }


def leaves(node, path=()):
    """Yield the path and the value of each scalar but null, in order. A list's items share their path."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from leaves(value, (*path, key))
    elif isinstance(node, list):
        for value in node:
            yield from leaves(value, path)
    elif node is not None:
        yield path, node


def accumulated(events):
    """Return what a client gathers at each path: texts joined, logprobs listed, and other values once."""
    gathered = {}
    for event in events:
        for path, value in leaves(event):
            gathered.setdefault((event.get("type"), event.get("output_index"), *path), []).append(value)
    for path, values in gathered.items():
        if path[-1] in _PIECES:
            gathered[path] = "".join(values)
        elif "logprobs" not in path[:-1]:
            gathered[path] = [value for value, _ in groupby(values)]
    return gathered


def ask(api, name, *, stream):
    path, body = REQUESTS[name]
    response = api.send(path, **body, stream=stream)
    assert response.is_success, response.text
    if not stream:
        return steady(response.json())
    lines = (line.removeprefix("data: ") for line in response.text.splitlines())
    events = [json.loads(line) for line in lines if line.startswith("{")]
    return steady([event for event in events if event.get("type") != "ping"])


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", REQUESTS)
def test_an_answer_is_the_same_however_its_deltas_are_merged(api, backend, name, stream):
    def answer(size):
        backend.size = size
        given = ask(api, name, stream=stream)
        return accumulated(given) if stream and name != "tgi" else given  # TGI has an event for each token.

    for said, pieces in ANSWERS.items():
        backend.says(*pieces)
        expected = answer(1)
        for size in SIZES:
            assert answer(size) == expected, (said, size)


def test_jetstreams_answer_is_the_same_however_its_deltas_are_merged(backend):
    context = SimpleNamespace(invocation_metadata=tuple, set_trailing_metadata=list)
    request = DecodeRequest(text_content={"text": "Hi"}).SerializeToString()

    async def answer(size):
        backend.size = size
        responses = Orchestrator(backend, ServiceConfig()).Decode(request, context)
        samples = [response.stream_content.samples[0] async for response in responses]
        return "".join(each.text for each in samples), [token for each in samples for token in each.token_ids]

    for pieces in ANSWERS.values():
        backend.says(*pieces)
        text, tokens = shared_loop().call(answer(1))
        assert text and all(shared_loop().call(answer(size)) == (text, tokens) for size in SIZES)


@pytest.mark.parametrize("said", ["half a character", "half, then special"])
def test_tgis_tokens_spell_its_text_when_that_ends_within_a_character(api, backend, said):
    backend.says(*ANSWERS[said])
    backend.size = 1
    [whole], events = (ask(api, "tgi", stream=stream) for stream in (False, True))
    tokens = whole["details"]["tokens"]
    assert [event["token"] for event in events] == tokens
    assert "".join(token["text"] for token in tokens if not token["special"]) == "Hé \ufffd"
    assert whole["generated_text"] == events[-1]["generated_text"] == "HiHé \ufffd"


@pytest.mark.parametrize("said", ["reasoning", "text around a call", "a stop"])
def test_a_responses_text_has_the_logprobs_of_its_own_tokens(api, backend, said):
    backend.says(*ANSWERS[said])
    backend.size = 1000
    output = ask(api, "responses", stream=False)["output"]
    texts = [item["content"][0] for item in output if item["type"] == "message"]
    spelt = [b"".join(bytes(entry["bytes"]) for entry in text["logprobs"]).decode() for text in texts]
    # A token may have a space that the text leaves out.
    assert [each.strip() for each in spelt] == [text["text"].strip() for text in texts] != []


@pytest.mark.parametrize("size", [1, 2, 4])
def test_an_upstreams_text_has_the_logprobs_of_its_own_tokens(size):
    reader, answer, parts = GenerationReader(Outgoing("", {}), 1, TokenCounts()), RemoteAnswer(), []
    chunks = [
        ("reasoning", "Hm", b"Hm"),
        ("content", "", HALF),
        ("content", "鷺", b"\xba"),
        ("content", ".", b"."),
    ]
    for count, (field, text, piece) in enumerate(chunks, 1):
        scored = {"token": text, "logprob": -1, "bytes": list(piece), "top_logprobs": []}
        choice = {"index": 0, "delta": {field: text}, "logprobs": {"content": [scored]}}
        reader.read_event(json.dumps({"choices": [choice]}).encode())
        if count % size == 0:
            parts += [part for _, delta in reader.take_deltas() for part in answer.push(delta)]
    spelt = [(part.text, b"".join(entry.piece for entry in part.logprobs)) for part in join_parts(parts)]
    assert spelt == [("Hm", b""), ("鷺.", "鷺.".encode())]


@pytest.mark.parametrize(("first_size", "later_size"), [(1, 1000), (7, 3), (1000, 1)])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_stream_goes_on_with_nothing_repeated_though_it_is_merged_otherwise(
    api, backend, protocol, first_size, later_size
):
    backend.says(ANSWER)
    path, body, join = PROTOCOLS[protocol]
    backend.size = first_size
    ids, events = zip(*read_events(api, path, **body), strict=True)
    assert len(set(ids)) == len(ids) > (10 if first_size == 1 else 3)
    texts = list(map(json.dumps, events))
    expected, backend.size = join(events), later_size
    for cut in {*range(0, len(ids), len(ids) // 8 + 1), len(ids) - 2}:
        rest = [event for _, event in read_events(api, path, ids[cut], **body)]
        assert join([*map(json.loads, texts[: cut + 1]), *rest]) == expected, ids[cut]
