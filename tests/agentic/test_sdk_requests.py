"""Every field and type of the installed SDKs' requests is honoured, ignored with a header, or refused."""

import re
from functools import partial
from typing import NamedTuple

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import input_token_count_params, response_compact_params, response_create_params

from tests.agentic import sdk_decisions as decided
from tests.agentic.sdk_types import WORD, Walker
from tests.support.wire import user

# These show that a text was taken for an image, a URL, an upload or a stored answer, and so was not dropped.
FOLLOWED = re.compile("cannot see images|fetched only from|not among your files|Nothing is stored|not held")


class Route(NamedTuple):
    path: str
    request_type: type
    decisions: dict
    samples: dict
    least: dict  # What a request has, unless the feature brings its own. The tools are for a choice.


_CHAT_TOOLS = [
    {"type": kind, kind: {"name": name}} for kind, name in (("function", "feed"), ("custom", "patch"))
]
_RESPONSES_TOOLS = [{"type": "function", "name": "feed"}, {"type": "custom", "name": "patch"}]
_RESPONSES_TOOLS += [{"type": kind} for kind in ("shell", "apply_patch", "computer")]
_MESSAGES = (decided.MESSAGES, decided.MESSAGES_SAMPLES, {"tools": [{"name": "feed"}]})
ROUTES = {
    "completions": Route(
        "/v1/completions",
        completion_create_params.CompletionCreateParamsNonStreaming,
        decided.COMPLETIONS,
        decided.COMPLETIONS_SAMPLES,
        {},
    ),
    "chat": Route(
        "/v1/chat/completions",
        chat_create_params.CompletionCreateParamsNonStreaming,
        decided.CHAT,
        decided.CHAT_SAMPLES,
        {"logprobs": True, "max_tokens": 1, "tools": _CHAT_TOOLS},
    ),
    "responses": Route(
        "/v1/responses",
        response_create_params.ResponseCreateParamsNonStreaming,
        decided.RESPONSES,
        decided.RESPONSES_SAMPLES,
        {"model": "wren", "input": "Hi", "max_output_tokens": 1, "tools": _RESPONSES_TOOLS},
    ),
    "messages": Route("/v1/messages", beta_create_params.MessageCreateParamsNonStreaming, *_MESSAGES),
}
# They take parts of the requests above. Each has the route whose decisions it follows, and its own fields.
SMALLER_REQUESTS = {
    response_compact_params.ResponseCompactParams: ("responses", ()),
    input_token_count_params.InputTokenCountParams: ("responses", ("personality",)),
    message_create_params.MessageCreateParamsNonStreaming: ("messages", ()),
    message_count_tokens_params.MessageCountTokensParams: ("messages", ()),
}


def verdict_on(decisions, name):
    owner, _, field = name.rpartition(".") if "." in name or ":" not in name else (name, "", "")
    place, _, tag = owner.partition(":")
    for word in (f"{tag}.{field}", field) if field else (f":{tag}",):
        for verdict, words in decisions.get(place, {}).items():
            if word in words.split():
                return verdict
    return None


def features_of(route, request_type):
    verdict = partial(verdict_on, route.decisions)
    walker = Walker(route.samples, lambda name: verdict(name) in ("read", "honoured"))
    return [(feature, verdict(feature.name)) for feature in walker.walk(request_type)]


def between_user_turns(request):
    lists = [name for name in ("messages", "input") if isinstance(request.get(name), list)]
    return request | {name: [*user("Hi"), *request[name], *user("Hi")] for name in lists}


def fault_in(feature, verdict, answer, prompt):
    """Say how an answer goes against the decision about its request's feature, if it does."""
    if verdict == "refused":
        return answer.status_code != 400 and "it was not refused"
    if not answer.is_success and not FOLLOWED.search(answer.text):
        return answer.text
    own_name = re.split("[.:]", feature.name)[-1]
    named = [re.split("[.:]", each)[-1] for each in answer.headers.get("x-aviary-ignored", "").split(", ")]
    # A dated tool is named as its request names it, without the date.
    is_named = any(each and re.fullmatch(rf"{re.escape(each)}(_\d{{8}})?", own_name) for each in named)
    if is_named != (verdict == "ignored"):
        return f"the header is {answer.headers.get('x-aviary-ignored')}"
    return verdict == "read" and answer.is_success and WORD not in prompt and "it is not in the prompt"


@pytest.mark.parametrize("name", ROUTES)
def test_each_feature_is_decided_and_served_as_decided(api, script, name):
    script.says("")
    route = ROUTES[name]
    features = features_of(route, route.request_type)
    assert [feature.name for feature, verdict in features if not verdict] == []
    faults = {}
    for feature, verdict in features:
        least = route.least if "tool_choice" in feature.request else route.least | {"tools": None}
        answer = api.send(route.path, **least | between_user_turns(feature.request))
        if fault := fault_in(feature, verdict, answer, script.last_prompt):
            faults[feature.name] = fault
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())


@pytest.mark.parametrize("request_type", SMALLER_REQUESTS, ids=lambda kind: kind.__name__)
def test_the_smaller_requests_have_nothing_undecided(request_type):
    name, own_fields = SMALLER_REQUESTS[request_type]
    features = features_of(ROUTES[name], request_type)
    assert tuple(feature.name for feature, verdict in features if not verdict) == own_fields


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"resumption": {"type": "enabled", "token": "a"}}, "resumption.token is not supported"),
        ({"messages": user([{"type": "document", "source": {"type": "url", "url": "a.pdf"}}])}, "plain-text"),
    ],
)
def test_content_that_cannot_be_read_is_refused(api, body, words):
    assert words in api.post("/v1/messages", 400, **{"messages": user("Hi")} | body)["error"]["message"]
