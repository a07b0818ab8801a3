"""Upstreams that refuse, stall, talk nonsense or die. Each gives a fallback or a clear error."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import anthropic
import ollama
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aviary.remote.refusals import retry_after_s
from tests.gateway.conftest import PROTOCOLS, UPSTREAM_KEY, Gateway
from tests.service.conftest import KEY
from tests.support import upstream as scripts
from tests.support.service import eventually, free_port
from tests.support.upstream import (
    DIE,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    STALL,
    WORDS,
    refusing,
    replying,
    saying,
    streaming,
)
from tests.support.wire import user
from tests.tasks.watching import leaving

CHAT = "/v1/chat/completions"
ASKED = {"messages": user("When do owls hunt?")}
ESTIMATE = 9  # Of that prompt: 18 bytes, in one message.
REPORTED = (1, PROMPT_TOKENS, OUTPUT_TOKENS)
BEFORE_A_TOKEN = {
    "refused": (None, 502, "could not be reached"),
    "hangs up": (scripts.hanging_up, 502, "closed the connection"),
    "silent": (scripts.silent, 504, "within 0.3 s"),
    "only pings": (streaming(STALL), 504, "within 0.3 s"),
    "429": (refusing(429), 429, "at its limit"),
    "500": (refusing(500, f"Bad key {UPSTREAM_KEY}"), 502, "HTTP 500"),
    "401": (refusing(401, f"Bad key {UPSTREAM_KEY}"), 502, "refused this service's key"),
    "404": (refusing(404), 502, "no such model"),
    "a page": (replying("<html>Sign in</html>"), 502, "did not answer in|ended its stream"),
    "other JSON": (replying({"hello": "world"}), 502, "did not answer in"),
    "wrong types": (replying({"choices": "many", "content": 7}), 502, "did not answer in"),
    "an error with 200": (replying({"error": {"message": f"{UPSTREAM_KEY} is out"}}), 502, "is out"),
    "not JSON": (streaming(b"data: \xff{\n\n"), 502, "did not answer in"),
    "no events": (streaming(), 502, "ended its stream"),
    "dies after its opening": (saying([], then=[DIE]), 502, "closed the connection"),
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("fault", BEFORE_A_TOKEN)
def test_a_failure_before_the_first_token_falls_back_or_is_a_clear_error(gateway, protocol, fault):
    script, status, words = BEFORE_A_TOKEN[fault]
    where = {"url": None if script else f"http://127.0.0.1:{free_port()}"}
    where |= {"timeout_s": 0.3} if status == 504 else {}
    alone, spare = gateway.add(script, protocol, **where), gateway.add()
    answer = alone.send(CHAT, **ASKED)
    assert answer.status_code == status and any(each in answer.text for each in words.split("|")), answer.text
    assert UPSTREAM_KEY[3:] not in answer.text and alone.model in answer.text

    backed = gateway.add(script, protocol, **where, top={"fallbacks": [spare.model]})
    chunks = backed.chunks(ASKED["messages"])
    assert {chunk["model"] for chunk in chunks} == {spare.model}
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "".join(WORDS)
    assert (gateway.usage(alone), gateway.usage(backed), gateway.usage(spare)) == (
        (0, 0, 0),
        (0, 0, 0),
        REPORTED,
    )


def read_chat(service, model):
    for chunk in service.client(KEY).chat.completions.create(model=model, **ASKED, stream=True):
        yield chunk.choices[0].delta.content or ""


def read_response(service, model):
    for event in service.client(KEY).responses.create(model=model, input=ASKED["messages"], stream=True):
        yield getattr(event, "delta", "")


def read_message(service, model):
    client = anthropic.Anthropic(base_url=service.url, api_key=KEY, max_retries=0)
    with client.messages.stream(model=model, max_tokens=50, **ASKED) as stream:
        yield from stream.text_stream


def read_lines(service, model):
    client = ollama.Client(service.url, headers={"authorization": f"Bearer {KEY}"})
    for chunk in client.chat(model, ASKED["messages"], stream=True):
        yield chunk.message.content


IN_MID_STREAM = {
    "dies": ([DIE], read_chat),
    "stalls": ([STALL], read_response),
    "nonsense": ([b"data: <html>\n\n"], read_message),
    "an error": ([{"type": "error", "error": {"message": f"Overloaded, {UPSTREAM_KEY}"}}], read_lines),
    "just ends": ([b": bye\n\n"], read_message),
    "says it is done": (["[DONE]"], read_chat),
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("fault", IN_MID_STREAM)
def test_a_failure_in_mid_stream_is_an_error_and_what_came_is_counted(gateway, protocol, fault):
    (then, read), spare, pieces = IN_MID_STREAM[fault], gateway.add(), []
    script = saying(WORDS[:3], then=then, pause_s=0.01)
    patience_s = 2 if fault == "stalls" else 60
    api = gateway.add(script, protocol, stream_timeout_s=patience_s, top={"fallbacks": [spare.model]})
    with pytest.raises(
        (openai.APIError, anthropic.APIError, ollama.ResponseError), match="The server behind"
    ) as caught:
        pieces.extend(read(gateway.service, api.model))
    assert "".join(pieces) == "".join(WORDS[:3]) and UPSTREAM_KEY not in str(caught.value)
    # Anthropic's protocol gives the prompt's count first.
    eventually(lambda: gateway.usage(api) == (1, ESTIMATE if protocol == "openai" else PROMPT_TOKENS, 3), 5)
    assert not gateway.seen(spare)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_usage_is_estimated_where_the_upstream_gives_none(gateway, protocol, usage):
    api = gateway.add(saying(usage=usage), protocol)
    streamed = api.chunks(ASKED["messages"], stream_options={"include_usage": True})[-1]["usage"]
    assert (streamed["prompt_tokens"], streamed["completion_tokens"]) == (ESTIMATE, len(WORDS))
    whole = api.send(CHAT, **ASKED)
    assert "estimate" in whole.headers["x-aviary-warning"] and whole.json()["usage"]["completion_tokens"] == 5
    eventually(lambda: gateway.usage(api) == (2, 2 * ESTIMATE, 10), 5)


def test_an_answer_is_whole_though_its_usage_never_comes(gateway):
    api = gateway.add(saying(then=[scripts.chunk("stop"), DIE]))
    assert api.chunks("Hi")[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("stream", [True, False])
def test_a_caller_that_leaves_stops_the_upstream_and_pays_for_the_prompt(gateway, stream):
    api = gateway.add(saying(WORDS[:2], then=[STALL]) if stream else scripts.silent)
    body = {"model": api.model} | ASKED
    if stream:
        with gateway.service.client(KEY).chat.completions.create(**body, stream=True) as chunks:
            next(chunk for chunk in chunks if "hunt" in (chunk.choices[0].delta.content or ""))
    else:
        with leaving(gateway.service, CHAT, json=body, headers={"authorization": f"Bearer {KEY}"}):
            eventually(lambda: gateway.seen(api))
    eventually(lambda: not gateway.upstream.unfinished and gateway.usage(api) == (1, ESTIMATE, 2 * stream), 5)


def test_a_stream_that_nothing_else_could_answer_gets_keep_alives_while_it_waits(gateway):
    events = scripts.openai_events(WORDS, scripts.USAGE)
    api = gateway.add(streaming(*[b": ping\n\n"] * 8, *events, pause_s=0.1))
    lines = list(api.lines(CHAT, **ASKED))
    assert lines[0] == ": ping" and lines[-1] == "data: [DONE]"


def test_a_callers_mistake_is_passed_on_and_neither_falls_back_nor_rests_the_upstream(gateway):
    spare = gateway.add()
    echo = f"temperature is too high (Bearer {UPSTREAM_KEY}, or {UPSTREAM_KEY[:11]}***)"
    api = gateway.add(refusing(400, echo), top={"fallbacks": [spare.model]})
    for _ in range(4):
        message = api.chat("Hi", 400)["error"]["message"]
    assert "temperature is too high" in message and "sk-up" not in message
    assert len(gateway.seen(api)) == 4 and not gateway.seen(spare)
    gateway.upstream.scripts[api.model] = refusing(400, "prompt is too long: 9 tokens > 8 maximum")
    assert api.chat("Hi", 400)["error"]["code"] == "context_length_exceeded"


def test_a_redirect_is_not_followed(gateway):
    api = gateway.add(refusing(307, location=f"{gateway.upstream.url}/elsewhere"))
    assert "redirect" in api.chat("Hi", 502)["error"]["message"]
    assert [each.path for each in gateway.seen(api)] == [CHAT]


def test_retry_after_is_honoured_and_passed_on(gateway):
    api = gateway.add(refusing(429, retry_after="2"))
    began, first = time.monotonic(), api.send(CHAT, **ASKED)
    assert (first.status_code, first.headers["retry-after"]) == (429, "2")
    gateway.upstream.scripts[api.model] = saying()
    eventually(lambda: api.send(CHAT, **ASKED).status_code == 200, 10)
    assert len(gateway.seen(api)) == 2 and time.monotonic() - began > 1


def test_retry_after_is_read_in_each_form():
    assert 25 < retry_after_s({"retry-after": formatdate(time.time() + 30, usegmt=True)}) <= 30
    assert retry_after_s({"retry-after": "9", "retry-after-ms": "250"}) == 0.25
    assert [retry_after_s({"retry-after": each}) for each in ("soon", "-1", "nan", "inf")] == [0, 0, 0, 600]


def test_an_upstream_that_keeps_failing_rests(gateway):
    spare = gateway.add()
    api = gateway.add(refusing(500), rest_s=60, top={"fallbacks": [spare.model]})
    assert {api.chat("Hi")["model"] for _ in range(6)} == {spare.model} and len(gateway.seen(api)) == 3
    status = gateway.service.status()["models"][api.model]
    assert status["state"] == "resting" and "HTTP 500" in status["remote"]["detail"]
    assert api.get(f"/health/{api.model}", 503) == {"status": "resting"} and api.get("/health")


def test_an_upstream_is_tried_again_after_its_rest(gateway):
    spare = gateway.add()
    api = gateway.add(refusing(500), rest_s=0.2, top={"fallbacks": [spare.model]})
    assert {api.chat("Hi")["model"] for _ in range(3)} == {spare.model}  # The third failure begins the rest.
    gateway.upstream.scripts[api.model] = saying()
    eventually(lambda: api.chat("Hi")["model"] == api.model, 10)
    assert api.get(f"/health/{api.model}") == {"status": "ready"}


def test_a_resting_model_with_no_fallback_is_still_tried(gateway):
    api = gateway.add(refusing(500), rest_s=60)
    for _ in range(4):
        api.chat("Hi", 502)
    gateway.upstream.scripts[api.model] = saying()
    assert api.chat("Hi") and api.get(f"/health/{api.model}")


def test_retries_are_for_failures_that_may_pass(gateway):
    answers = [refusing(503), refusing(429, retry_after_ms="50"), saying(), refusing(401)]
    api = gateway.add(lambda request, body: answers.pop(0)(request, body), retries=2)
    assert api.chat("Hi") and api.chat("Hi", 502) and not answers


def test_requests_beyond_the_models_bound_wait_and_then_are_refused(gateway):
    bounds = {"deployment_config": {"max_ongoing_requests": 2, "max_queued_requests": 2}}
    api = gateway.add(streaming(go_on := threading.Event()), top=bounds)  # It then fails, with no events.
    with ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(api.send, CHAT, **ASKED) for _ in range(4)]
        try:
            eventually(lambda: gateway.service.model(api.model)["load"]["queued"] == 2)
            eventually(lambda: len(gateway.seen(api)) >= 2)
            assert api.chat("Hi", 429)["error"]["code"] == "queue_full" and len(gateway.seen(api)) == 2
        finally:
            go_on.set()
    assert [answer.result().status_code for answer in answers] == [502] * 4 and len(gateway.seen(api)) == 4


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2)
    | st.sampled_from(["", "stop", "tool_use", "{", "message_delta"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                [
                    "choices",
                    "delta",
                    "message",
                    "content",
                    "tool_calls",
                    "function",
                    "name",
                    "arguments",
                    "index",
                    "finish_reason",
                    "usage",
                    "type",
                    "content_block",
                    "text",
                    "partial_json",
                    "stop_reason",
                    "prompt_tokens",
                    "logprobs",
                    "id",
                    "signature",
                ]
            ),
            inner,
            max_size=4,
        )
    ),
)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_event_causes_an_internal_error(in_process, upstream, protocol):
    api = Gateway(in_process, upstream).add(None, protocol)

    @settings(max_examples=60)
    @given(st.lists(VALUES, max_size=3))
    def check(events):
        ending = scripts.openai_events([], None) if protocol == "openai" else scripts.message_events([])
        upstream.scripts[api.model] = streaming(*map(json.dumps, events), *ending)
        assert api.send("/v1/responses", input="Hi").status_code in (200, 502)

    check()
