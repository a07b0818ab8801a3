"""OpenAI's predicted outputs."""

import pytest

from tests.support.wire import user

SAID = "The heron stood in the shallow water and waited for the fish."


def predicting(content):
    return {"prediction": {"type": "content", "content": content}}


def counts(usage):
    details = usage["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def test_usage_counts_the_predictions_tokens_for_each_choice_whole_or_streamed(api, script):
    script.says(SAID)
    plain = api.chat(user("Hi"))
    assert "accepted_prediction_tokens" not in plain["usage"]["completion_tokens_details"]
    tokens = plain["usage"]["completion_tokens"] - 1  # The last one ends the turn.
    right = api.chat(
        user("Hi"), **predicting([{"type": "text", "text": part} for part in (SAID[:9], SAID[9:])])
    )
    assert (right["choices"], counts(right["usage"])) == (plain["choices"], (tokens, 0))
    edited = predicting(SAID.replace("shallow", "QQQ"))
    accepted, rejected = counts((whole := api.chat(user("Hi"), **edited))["usage"])
    assert (whole["choices"], whole["usage"]["completion_tokens"]) == (plain["choices"], tokens + 1)
    assert tokens / 2 < accepted < tokens and 3 <= rejected <= 4
    body = {"messages": user("Hi"), "n": 2, "stream_options": {"include_usage": True}} | edited
    *_, last = api.events("/v1/chat/completions", **body)
    assert counts(last["usage"]) == (2 * accepted, 2 * rejected)


@pytest.mark.parametrize(
    ("prediction", "words"),
    [
        ({"type": "file", "content": "a"}, "prediction.type"),
        ({"type": "content", "content": "Q" * 500}, "prediction is longer than the model's context of 200"),
    ],
)
def test_a_bad_prediction_is_refused(api, prediction, words):
    assert words in api.chat(user("Hi"), 400, model="short", prediction=prediction)["error"]["message"]
