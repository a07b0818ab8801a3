"""Each route's requests at and just past its stated limits, and one that lasts until its client leaves."""

import json
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.support.batches import jsonl, request
from tests.support.seeing import asking, data_url, picture, saved
from tests.support.sounds import encode, silence
from tests.support.wire import user

MB = 1_000_000
UPLOAD_BYTES = 40 * MB  # The service's --max-upload-bytes.


class Case(NamedTuple):
    """`send` takes the API, and returns a JSON body, or httpx's arguments under the key "httpx"."""

    name: str
    send: Callable
    status: int = 200
    words: str = ""  # In a refusal.
    most_megabytes: int = 250


class Row(NamedTuple):
    cases: list[Case]
    model: str = "wren"
    endless: Callable | None = None  # Makes a request that would take a minute or more.
    is_json: bool = True  # Then it is also tried past each limit of a JSON body.
    path: Callable | None = None  # Takes the API, and returns the path, for a route that names something.


def pair(name, limit, make, words, status=400):
    """Return the cases at a limit and one past it. `make` takes the count."""
    return [
        Case(f"{limit:,} {name}", lambda _: make(limit)),
        Case(f"{limit + 1:,} {name}", lambda _: make(limit + 1), status, words),
    ]


def too_long(name, make):
    return Case(name, lambda _: make(), 400, "maximum context length", 200)


_CHANCE = random.Random(0)
_WORDS = " ".join("".join(_CHANCE.choices("etaoinshrdlu", k=_CHANCE.randint(2, 9))) for _ in range(9000))


def prose(size):
    """Words of real lengths, with one character that makes Python keep four bytes for each."""
    return (_WORDS * (size // len(_WORDS) + 1))[: size - 1] + "🦉"


def functions(count, properties=2, about=""):
    def parameters(number):
        listed = {f"p{number}_{at}": {"type": "string", "description": about} for at in range(properties)}
        return {"type": "object", "properties": listed, "required": list(listed)}

    return [{"name": f"t{number}", "parameters": parameters(number)} for number in range(count)]


def forced(*arguments):
    tools = [{"type": "function", "function": each} for each in functions(*arguments)]
    return {"messages": user("Hi"), "tools": tools, "tool_choice": "required", "max_tokens": 4}


def parts(count, kind="text"):
    return [{"type": kind, "text": "a"}] * count


def turns(count, text="a"):
    return [{"role": ("user", "assistant")[(count - at + 1) % 2], "content": text} for at in range(count)]


def calls(count):
    """One turn with many calls, and their results in the opposite order."""
    made = [{"id": str(n), "function": {"name": "a", "arguments": "{}"}} for n in range(count)]
    results = [{"role": "tool", "tool_call_id": str(n), "content": "a"} for n in reversed(range(count))]
    return [*user("Hi"), {"role": "assistant", "tool_calls": made}, *results]


def references(api):
    body = {"input": "Hi", "max_output_tokens": 170, "logit_bias": {str(long_token(api)): 100}}
    [item] = api.post("/v1/responses", **body, skip_special_tokens=False)["output"]
    assert len(item["content"][0]["text"]) > 20_000
    return {"input": [{"type": "item_reference", "id": item["id"]}] * 9999 + user("Hi")}


LONG_TOKEN = f"<{'w' * 126}>"  # As real vocabularies have, so a text's length says little of its tokens.


def long_token(api):
    return api.post("/tokenize", prompt=LONG_TOKEN, add_special_tokens=False)["tokens"][0]


def crowded_response(api):
    body = {"input": turns(10_000, "a" * 1400), "truncation": "auto", "max_output_tokens": 1, "store": True}
    return api.send("/v1/responses", **body, model="short").raise_for_status().json()["id"]


def upload(content, purpose="batch"):
    return {"httpx": {"files": {"file": ("a.jsonl", content)}, "data": {"purpose": purpose}}}


def uploaded(api, content):
    return api.http.post("/v1/files", **upload(content)["httpx"]).raise_for_status().json()["id"]


def batch_of(content):
    return lambda api: {
        "model": None,
        "input_file_id": uploaded(api, content()),
        "endpoint": "/v1/completions",
        "completion_window": "24h",
    }


def recording(content):
    return {"httpx": {"files": {"file": ("a", content)}, "data": {"model": "ear"}}}


def chirps(seconds):
    """Sound that is not silence, so that the model has to hear all of it."""
    time = np.arange(seconds * 8000) / 8000
    return encode(np.sin(900 * time * (1 + time % 1)) * (time % 0.5 < 0.3) / 2, rate=8000, given_rate=8000)


ONE = {"max_tokens": 1}
ENDLESS = {"model": "slow", "max_tokens": 8000, "ignore_eos": True}
_ENDLESS_FORMAT = {"type": "string", "pattern": "^x{8000}$"}
SMALL_IMAGE = data_url(saved(picture(0, (32, 32))))

_COMPLETIONS = [
    *pair("prompts", 2048, lambda n: ONE | {"prompt": ["a"] * n}, "at most 2048"),
    *pair("choices", 128, lambda n: ONE | {"prompt": "a", "n": n}, "less than or equal to 128"),
    *pair("tokens, 125 times", 8000, lambda n: ONE | {"prompt": [20] * n, "n": 125}, "1,000,000 tokens"),
    *pair(
        "stop strings", 32, lambda n: {"prompt": "a", "stop": [f"{at:1000}" for at in range(n)]}, "at most 32"
    ),
    *pair("stop tokens", 256, lambda n: ONE | {"prompt": "a", "stop_token_ids": [20] * n}, "at most 256"),
    *pair(
        "bytes of grammar",
        256 << 10,
        lambda n: ONE | {"prompt": "a", "guided_choice": ["a" * (n - 9)]},
        "256 KiB",
    ),
    too_long("a 14 MB prompt", lambda: {"prompt": prose(14 * MB)}),
    too_long("14 MB of one letter", lambda: {"prompt": "a" * 14 * MB}),
    Case("14 MB, truncated", lambda _: ONE | {"prompt": prose(14 * MB), "truncate_prompt_tokens": 100}),
    Case(
        "14 MB of grammar", lambda _: {"prompt": "a", "guided_grammar": "root ::= a\n" * MB}, 400, "256 KiB"
    ),
    Case("14 MB of regex", lambda _: {"prompt": "a", "guided_regex": "a" * 14 * MB}, 400, "256 KiB"),
    Case(
        "290,000 wrong biases",
        lambda _: {"prompt": "a", "logit_bias": dict.fromkeys(range(290_000), "a")},
        400,
        "wrong type",
    ),
]
_CHAT = [
    *pair("tools", 1024, lambda n: forced(n, 1), "at most 1024"),
    Case("1,000 small tools", lambda _: forced(1000, 2, "Some words about it.")),
    *pair("properties", 6000, lambda n: forced(n // 6, 6) if n == 6000 else forced(1, n), "can bind 6,000"),
    Case("over 1 MiB of schemas", lambda _: forced(1000, 1, "a" * 1000), 400, "1,024 KiB"),
    *pair(
        "messages",
        10_000,
        lambda n: ONE | {"messages": turns(n), "truncate_prompt_tokens": 100},
        "at most 10000",
    ),
    Case("99,990 parts", lambda _: ONE | {"messages": user(parts(99_990)), "truncate_prompt_tokens": 100}),
    Case("550,000 parts", lambda _: {"messages": user(parts(550_000))}, 400, "Send less at a time", 200),
    Case("9,000 calls", lambda _: ONE | {"messages": calls(9000), "truncate_prompt_tokens": 100}),
    too_long("a 14 MB message", lambda: {"messages": user(prose(14 * MB))}),
    too_long("14 MB in 10,000 messages", lambda: {"messages": user(prose(1400)) * 10_000}),
    *pair(
        "images", 64, lambda n: ONE | {"model": "eye", "messages": [asking(*[SMALL_IMAGE] * n)]}, "64 images"
    ),
]
_RESPONSES_REFUSALS = [
    Case("9,999 references", references, 400, "refers to", 200),
    Case(
        "400,000 parts",
        lambda _: {"input": user(parts(400_000, "input_text"))},
        400,
        "Send less at a time",
        200,
    ),
    Case("10,001 items", lambda _: {"input": turns(10_001)}, 400, "at most 10000"),
]
_TRUNCATED = {"model": "short", "truncation": "auto", "max_output_tokens": 1}
_MESSAGES_REFUSALS = [
    Case("550,000 blocks", lambda _: {"messages": user(parts(550_000))}, 400, "Send less at a time", 200),
    Case("10,001 turns", lambda _: {"messages": turns(10_001)}, 400, "at most 10000"),
]
_RERANK = Row(
    [
        *pair("documents", 2048, lambda n: {"query": "a", "documents": ["b"] * n}, "at most 2048"),
        Case("7 MB against 7 MB", lambda _: {"query": prose(7 * MB), "documents": [prose(7 * MB)]}),
    ],
    "ranker",
    lambda: {"query": "a", "documents": [f"{n} {prose(3000)}" for n in range(1900)]},
)
_AUDIO = Row(
    [
        Case("an hour", lambda _: recording(encode(silence(3600), "flac", "flac"))),
        Case(
            "past 2 hours",
            lambda _: recording(encode(np.zeros(7210_000), "flac", "flac", 1000, given_rate=1000)),
            400,
            "2 hours",
        ),
        Case("a large file", lambda _: recording(bytes(UPLOAD_BYTES + 1)), 413, f"{UPLOAD_BYTES:,}"),
    ],
    "ear",
    lambda: recording(chirps(900)),
    is_json=False,
)
_TGI = Row(
    [
        Case(
            "a 14 MB prompt",
            lambda _: {"model": None, "inputs": prose(14 * MB)},
            422,
            "maximum context length",
            200,
        ),
        Case(
            "14 MB, truncated",
            lambda _: {
                "model": None,
                "inputs": prose(14 * MB),
                "parameters": {"truncate": 9, "max_new_tokens": 1},
            },
        ),
    ],
    endless=lambda: {
        "model": None,
        "inputs": "a",
        "parameters": {"grammar": {"type": "regex", "value": "x{8000}"}},
    },
)

TABLE = {
    "POST /v1/completions": Row(_COMPLETIONS, endless=lambda: ENDLESS | {"prompt": "a"}),
    "POST /v1/chat/completions": Row(_CHAT, endless=lambda: ENDLESS | {"messages": user("a")}),
    "POST /v1/fim/completions": Row(
        [too_long("14 MB around the gap", lambda: {"prompt": prose(7 * MB), "suffix": prose(7 * MB)})],
        endless=lambda: ENDLESS | {"prompt": "a", "guided_regex": "x{8000}"},
    ),
    "POST /v1/responses": Row(
        [
            *_RESPONSES_REFUSALS,
            too_long("a 14 MB input", lambda: {"input": prose(14 * MB)}),
            Case(
                "14 MB in 10,000 items, truncated",
                lambda _: _TRUNCATED | {"input": turns(10_000, prose(1400))},
            ),
            Case(
                "a turn after 10,000 items",
                lambda api: {"input": "a", "previous_response_id": crowded_response(api)},
                400,
                "10,000 items",
            ),
        ],
        endless=lambda: ENDLESS | {"input": "a"},
    ),
    "POST /v1/responses/compact": Row(
        [*_RESPONSES_REFUSALS, too_long("a 14 MB input", lambda: {"input": prose(14 * MB)})],
        endless=lambda: ENDLESS | {"input": "a"},
    ),
    "POST /v1/responses/input_tokens": Row(
        [*_RESPONSES_REFUSALS, Case("10,000 items", lambda _: {"input": turns(10_000)})]
    ),
    "GET /v1/responses/{response_id}/input_items": Row(
        [
            Case("100 of 10,000", lambda _: {"httpx": {"params": {"limit": 100}}}),
            Case("101", lambda _: {"httpx": {"params": {"limit": 101}}}, 400, "100"),
        ],
        is_json=False,
        path=lambda api: f"/v1/responses/{crowded_response(api)}/input_items",
    ),
    "POST /v1/messages": Row(
        [
            *_MESSAGES_REFUSALS,
            too_long("a 14 MB message", lambda: {"messages": user(prose(14 * MB))}),
            too_long(
                "99,990 blocks", lambda: {"messages": user([{"type": "text", "text": "a b " * 25}] * 99_990)}
            ),
        ],
        endless=lambda: ENDLESS | {"messages": user("a")},
    ),
    "POST /v1/messages/count_tokens": Row(
        [
            *_MESSAGES_REFUSALS,
            Case("10,000 turns", lambda _: {"messages": turns(10_000)}),
            Case(
                "a 14 MB message",
                lambda _: {"messages": user(prose(14 * MB))},
                400,
                "4,000,000 characters",
                200,
            ),
        ]
    ),
    "POST /tokenize": Row(pair("characters", 4 * MB, lambda n: {"prompt": prose(n)}, "4,000,000 characters")),
    "POST /detokenize": Row(pair("tokens", MB, lambda n: {"tokens": [300] * n}, "at most 1000000")),
    "POST /v1/embeddings": Row(
        [
            *pair("texts", 2048, lambda n: {"input": ["a"] * n}, "at most 2048"),
            too_long("a 14 MB text", lambda: {"input": prose(14 * MB)}),
            Case("14 MB, truncated", lambda _: {"input": prose(14 * MB), "truncate_prompt_tokens": -1}),
        ],
        "embedder",
        lambda: {"input": [f"{n} {prose(3000)}" for n in range(2048)], "truncate_prompt_tokens": -1},
    ),
    "POST /v1/rerank": _RERANK,
    "POST /v2/rerank": _RERANK,
    "POST /v1/score": Row(
        [
            *pair("pairs", 2048, lambda n: {"text_1": "a", "text_2": ["b"] * n}, "at most 2048"),
            Case("7 MB against 7 MB", lambda _: {"text_1": prose(7 * MB), "text_2": prose(7 * MB)}),
        ],
        "ranker",
        lambda: {"text_1": "a", "text_2": [f"{n} {prose(3000)}" for n in range(1900)]},
    ),
    "POST /v1/audio/transcriptions": _AUDIO,
    "POST /v1/audio/translations": _AUDIO._replace(cases=_AUDIO.cases[1:]),
    "POST /v1/files": Row(
        pair("bytes", UPLOAD_BYTES, lambda n: upload(bytes(n), "user_data"), f"{UPLOAD_BYTES:,}", 413),
        is_json=False,
    ),
    "GET /v1/files/{file_id}/content": Row(
        [Case("the largest", lambda _: {"httpx": {}}, most_megabytes=30)],
        is_json=False,
        path=lambda api: f"/v1/files/{uploaded(api, b'{}' + b' ' * (UPLOAD_BYTES - 2))}/content",
    ),
    # A batch is checked after this answer, and reports what is wrong itself. The test waits for that too.
    "POST /v1/batches": Row(
        [
            Case("a 14 MB row", batch_of(lambda: jsonl([request("a", model="wren", prompt=prose(14 * MB))]))),
            Case(
                "a row of 5,000,000 lists",
                batch_of(lambda: json.dumps([[]] * 5 * MB, separators=",:").encode()),
            ),
        ]
    ),
    "POST /explorer/api/votes": Row(
        [
            Case(
                "90,000 answers",
                lambda _: {"model": None, "id": "a", "answers": [{}] * 90_000},
                400,
                "at most 3",
            )
        ]
    ),
    "POST /api/chat": Row(
        [
            Case("10,001 messages", lambda _: {"messages": turns(10_001)}, 400, "at most 10000"),
            too_long("14 MB in 10,000 messages", lambda: {"messages": user(prose(1400)) * 10_000}),
            Case("90,000 options", lambda _: {"options": dict.fromkeys(range(90_000), 1)}, 400, "100"),
        ],
        endless=lambda: {"messages": user("a"), "format": _ENDLESS_FORMAT},
    ),
    "POST /api/generate": Row(
        [
            too_long("a 14 MB prompt", lambda: {"prompt": prose(14 * MB)}),
            Case("65 images", lambda _: {"prompt": "a", "images": ["AAAA"] * 65}, 400, "at most 64"),
        ],
        endless=lambda: {"prompt": "a", "format": _ENDLESS_FORMAT},
    ),
    "POST /api/embed": Row(
        [
            *pair("texts", 2048, lambda n: {"input": ["a"] * n}, "at most 2048"),
            Case("14 MB, truncated", lambda _: {"input": prose(14 * MB)}),
        ],
        "embedder",
    ),
    "POST /api/embeddings": Row([Case("14 MB, truncated", lambda _: {"prompt": prose(14 * MB)})], "embedder"),
    "POST /api/show": Row([Case("a 14 MB name", lambda _: {"model": prose(14 * MB)}, 404, "does not exist")]),
    "POST /tgi/{model}/generate": _TGI,
    "POST /tgi/{model}/generate_stream": _TGI,
    "POST /tgi/{model}/": _TGI._replace(cases=_TGI.cases[:1]),
    "POST /tgi/{model}/tokenize": Row(
        pair("bytes", MB, lambda n: {"model": None, "inputs": prose(n - 3)}, "1,000,000", 422)
    ),
}

# Each reason, and a pattern of the routes that it exempts.
EXEMPT = {
    "It reads or removes one record, which the route that made it has bounded.": (
        r"(GET|DELETE) /v1/(chat/completions|responses|files|batches)/\{\w+\}"
        r"|DELETE /explorer/api/votes/\{ballot\}"
    ),
    "It has no body, and sets a flag.": r"POST /v1/(responses|batches)/\{\w+\}/cancel",
    "It reads one page, as tests/api/test_batches.py shows.": r"GET /v1/(files|batches)",
    "It takes nothing that has a size, and describes the service.": (
        r"GET (/v1/models(/\{model\})?|/health(/\{model\})?|/v1/health_check|/metrics|/api/(tags|ps|version)"
        r"|/explorer/api/(models|leaderboard)|/tgi/\{model\}/(info|health|ping)?)"
    ),
    "It reads one key's rows, whatever its dates.": r"GET /v1/usage",
    "Only the operator can call it, and its body has the limits of every JSON body.": r"\w+ /admin/v1/.*",
}
