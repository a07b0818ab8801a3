from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest
import torch

from tests.support.engines import reference_logits, tokenizer_of
from tests.support.wire import saying, user

LONG = {"max_tokens": 60, "ignore_eos": True}


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompts_are_scored_cold_and_warm(api, tiny, max_tokens):
    prompts = [list(range(40 + max_tokens, 45 + max_tokens)), list(range(20 + max_tokens, 90 + max_tokens))]
    for _ in range(2):
        answer = api.complete(prompts, echo=True, logprobs=2, max_tokens=max_tokens, temperature=0)
        for prompt, choice in zip(prompts, answer["choices"], strict=True):
            logprobs = choice["logprobs"]
            assert {len(values) for values in logprobs.values()} == {len(prompt) + max_tokens}
            assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
            expected = reference_logits(tiny, prompt).log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
            torch.testing.assert_close(
                torch.tensor(logprobs["token_logprobs"][1 : len(prompt)]), expected, atol=0.05, rtol=0
            )
            assert all(len(top) in (2, 3) for top in logprobs["top_logprobs"][1:])
            for token, offset in zip(
                logprobs["tokens"][: len(prompt)], logprobs["text_offset"], strict=False
            ):
                assert choice["text"][offset:].startswith(token)


def test_logprobs_are_finite(api):
    one_value = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["only"]}}}
    for extra in ({}, {"response_format": one_value}):
        answer = api.chat("owl", top_p=0.05, logprobs=True, top_logprobs=8, max_tokens=9, seed=0, **extra)
        assert {len(entry["top_logprobs"]) for entry in answer["choices"][0]["logprobs"]["content"]} == {8}
        assert api.complete("owl", top_p=0.05, logprobs=8, echo=True, **extra)["choices"][0]["logprobs"][
            "tokens"
        ]


def test_logprob_bytes_spell_the_content(api):
    body = saying("🦉") | {"logprobs": True}
    streamed = [chunk["choices"][0]["logprobs"] for chunk in api.chunks("owl", **body)]
    for logprobs in ([api.chat("owl", **body)["choices"][0]["logprobs"]], filter(None, streamed)):
        assert (
            b"".join(bytes(entry["bytes"]) for part in logprobs for entry in part["content"]) == "🦉".encode()
        )


@pytest.mark.parametrize(
    "edge",
    [
        {"temperature": 3e-5},
        {"temperature": 1e-40},
        {"top_p": 0},
        {"top_p": 1e-9},
        {"top_k": 1},
        {"min_p": 1},
    ],
)
def test_tiny_sampling_values_are_greedy(api, edge):
    assert api.text("owl", **edge) == api.text("owl", temperature=0)


def test_the_widest_filters_change_nothing(api):
    widest = {"top_p": 1, "top_k": 800, "min_p": 0, "typical_p": 1}
    assert api.text("owl", seed=1, **widest, **LONG) == api.text("owl", seed=1, **LONG)


@pytest.mark.parametrize("seed", [0, 731])
@pytest.mark.parametrize("route", ["complete", "chat"])
def test_draws_depend_only_on_the_request(api, route, seed):
    def ask(prompt="owl", **body):
        return lambda: getattr(api, route)(prompt, **LONG, **body)["choices"]

    alone = ask(seed=seed)()
    assert together(ask(seed=seed), *(ask(f"wren {number}") for number in range(15)))[0] == alone
    assert ask()() != ask()()
    four = ask(seed=seed, n=4)()
    assert four == ask(seed=seed, n=4)()
    assert len({str(choice | {"index": 0}) for choice in four}) == 4


def test_a_neighbours_options_change_nothing(api):
    options = [{"frequency_penalty": 1.5}, {}, {"logprobs": 4}]
    calls = [
        lambda extra=extra: api.complete("owl", temperature=0, **LONG, **extra)["choices"]
        for extra in options
    ]
    alone = [call() for call in calls]
    assert together(*calls) == together(*reversed(calls))[::-1] == alone
    assert alone[0] != alone[1]


def test_ids_out_of_range_harm_no_neighbour(api, tiny):
    size, body = len(tokenizer_of(tiny).vocabulary.pieces), {"model": "slow", "seed": 1}

    def send_bad_ids():
        for bad in (size, -3, 2**70):
            for name, value in (("logit_bias", {bad: 1}), ("stop_token_ids", [bad]), ("prompt", [bad])):
                assert (
                    api.post("/v1/completions", 400, **{"prompt": "owl", name: value}, **body)["error"][
                        "param"
                    ]
                    == name
                )
        return api.text("owl", top_k=2 * size, **body)

    neighbour, clamped = together(lambda: api.text("owl", **body, **LONG), send_bad_ids)
    assert neighbour == api.text("owl", seed=1, **LONG)
    assert clamped == api.text("owl", seed=1)


def test_a_list_of_prompts_gives_each_its_choices_in_order(api):
    answer = api.complete(["owl", "wren"], n=2, seed=1)
    separate = [
        choice["text"]
        for prompt in ("owl", "wren")
        for choice in api.complete(prompt, n=2, seed=1)["choices"]
    ]
    assert [(choice["index"], choice["text"]) for choice in answer["choices"]] == list(enumerate(separate))


def test_best_of_returns_the_likeliest(api):
    everyone = api.complete("owl", n=5, seed=1, logprobs=0)["choices"]
    ranked = sorted(everyone, key=lambda choice: -fmean(choice["logprobs"]["token_logprobs"]))
    best = api.complete("owl", n=2, best_of=5, seed=1)["choices"]
    assert [(choice["text"], choice["logprobs"]) for choice in best] == [
        (each["text"], None) for each in ranked[:2]
    ]


def test_min_tokens_and_stop_token_ids(api):
    body = {"logit_bias": {50: 100}, "stop_token_ids": [50], "priority": -1}
    assert api.complete("owl", **body)["usage"]["completion_tokens"] == 1
    answer = api.post("/v1/chat/completions", messages=user("owl"), min_tokens=5, **body)
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (6, "stop")


def test_beam_search_returns_the_best_beams_first_and_is_not_streamed(api):
    beams = {"beam_width": 4, "max_tokens": 8, "ignore_eos": True}
    choices = api.complete("owl", n=3, logprobs=0, **beams)["choices"]
    totals = [sum(choice["logprobs"]["token_logprobs"]) for choice in choices]
    assert totals == sorted(set(totals), reverse=True)
    assert api.text("owl", **beams) == choices[0]["text"]
    assert api.chat(user("owl"), **beams)["usage"]["completion_tokens"] == 8
    for bad, param in [({"stream": True}, "beam_width"), ({"n": 5}, "n"), ({"top_p": 0.5}, "top_p")]:
        assert api.complete("owl", 400, **beams | bad)["error"]["param"] == param
    assert api.complete("owl", 400, length_penalty=2)["error"]["param"] == "length_penalty"
