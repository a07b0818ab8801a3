import json
from contextlib import closing

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import END_TOKENS, SMOL
from tests.support.wire import saying, user

GREEDY = {"temperature": 0, "model": SMOL, "max_tokens": 12}
PROMPT = "The three primary colours are"


@pytest.fixture(scope="module")
def tokens(api):
    return api.complete(PROMPT, logprobs=0, **GREEDY)["choices"][0]["logprobs"]["tokens"]


def test_no_part_of_a_stop_string_is_sent(api, tokens):
    whole = "".join(tokens)
    start = next(len("".join(tokens[:at])) + 1 for at in range(2, 8) if len(tokens[at]) > 1)
    stop = whole[start : start + 8]
    pieces = api.pieces(PROMPT, stop=stop, **GREEDY)
    assert "".join(pieces) == api.text(PROMPT, stop=stop, **GREEDY) == whole[: whole.index(stop)]
    assert all(pieces[:-1])

    near_miss = stop[:-1] + "\x07"
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = api.events("/v1/completions", prompt=PROMPT, stop=[near_miss], stream_options=options, **GREEDY)
    sent = ""
    for chunk in chunks[:-1]:  # One may hold several tokens. Only what could begin the stop string waits.
        sent += chunk["choices"][0]["text"]
        made = "".join(tokens[: chunk["usage"]["completion_tokens"]])
        assert made.startswith(sent) and near_miss.startswith(made.removeprefix(sent))
    assert sent == whole
    for limit in range(3, 9):
        cut = GREEDY | {"max_tokens": limit, "stop": near_miss}
        assert "".join(api.pieces(PROMPT, **cut)) == api.text(PROMPT, **cut) == "".join(tokens[:limit])


def test_a_stop_string_holds_back_no_other_text(api):
    body = {"model": "slow", "prompt": "owl", "max_tokens": 2000, "ignore_eos": True, "seed": 1}
    with closing(api.lines("/v1/completions", stop="\x07" * 9, **body)) as lines:
        [first] = json.loads(next(line for line in lines if line.startswith("data: "))[6:])["choices"]
    assert first["text"] and first["finish_reason"] is None


@pytest.mark.parametrize("model", ["tiny", "heron"])
def test_characters_arrive_whole(api, model):
    text = "鸚鵡🦜ñ"
    assert "".join(api.pieces("owl", model=model, **saying(text))) == text
    cut = saying(text) | {"model": model, "max_tokens": 8}
    assert "".join(api.pieces("owl", **cut)) == api.text("owl", **cut) == "鸚鵡\ufffd"


def test_sentencepiece_spaces_survive(api, heron):
    tokenizer, prompt = AutoTokenizer.from_pretrained(heron), "The heron stood"
    words = tokenizer.convert_tokens_to_ids(["▁the", "▁and"])
    body = {"model": "heron", "max_tokens": 6, "seed": 1, "logit_bias": dict.fromkeys(words, 100)}
    spelt = api.complete(prompt, logprobs=0, **body)["choices"][0]["logprobs"]["tokens"]
    ids = tokenizer.encode(prompt) + [words[[" the", " and"].index(word)] for word in spelt]
    assert prompt + "".join(api.pieces(prompt, **body)) == tokenizer.decode(ids, skip_special_tokens=True)
    assert not api.message("owl", **body)["content"].startswith(" ")


@pytest.mark.parametrize("token", END_TOKENS)
def test_every_end_token_ends_the_answer(api, token):
    [choice] = api.complete("owl", logit_bias={token: 100})["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert api.complete("owl", logit_bias={token: 100}, ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_there_is_exactly_one_bos(api, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    templated = tokenizer.apply_chat_template(user("owl"), add_generation_prompt=True, return_dict=False)
    assert api.chat("owl", max_tokens=1)["usage"]["prompt_tokens"] == len(templated)
    assert api.post("/tokenize", messages=user("owl"))["tokens"] == templated
    plain = tokenizer.encode("owl", add_special_tokens=False)
    assert api.complete("owl")["usage"]["prompt_tokens"] == len(plain) + 1
    assert api.complete(plain)["usage"]["prompt_tokens"] == len(plain)


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/completions", {"prompt": "owl"}), ("/v1/chat/completions", {"messages": user("owl")})],
)
def test_the_usage_chunk(api, path, body):
    body = body | {"max_tokens": 7, "ignore_eos": True}
    *chunks, last = api.events(path, stream_options={"include_usage": True}, **body)
    usage = api.post(path, **body)["usage"]
    assert last["choices"] == []
    assert [last["usage"][name] for name in ("prompt_tokens", "completion_tokens")] == [
        usage["prompt_tokens"],
        7,
    ]
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert all(chunk["choices"] for chunk in api.events(path, **body))


def test_each_choice_finishes_once(api):
    chunks = api.chunks("owl", n=3, seed=3, stop=["e", "a"], max_tokens=200)
    assert len({chunk["id"] for chunk in chunks}) == 1
    texts = set()
    for index in range(3):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert [choice["finish_reason"] for choice in own] == [None] * (len(own) - 1) + ["stop"]
        assert own[0]["delta"]["role"] == "assistant"
        texts.add("".join(choice["delta"].get("content", "") for choice in own))
    assert len(texts) > 1


def test_an_invalid_stream_is_refused_before_it_starts(api):
    body = {"model": "heron", "status": 400}
    assert api.complete([11] * 300, stream=True, **body) == api.complete([11] * 300, **body)


def test_line_separators_are_escaped(api):
    text = "up\u2028down\u0085left\u2029"
    lines = list(api.lines("/v1/completions", prompt=text, echo=True, **saying(text)))
    assert all(line.isascii() for line in lines)
    data = [json.loads(line[6:]) for line in lines[:-1] if line.startswith("data: ")]
    assert "".join(chunk["choices"][0]["text"] for chunk in data) == text * 2


def test_tokenize_and_detokenize(api):
    counted = api.post("/tokenize", prompt="The owl 🦉", add_special_tokens=False)
    assert (counted["count"], counted["max_model_len"]) == (len(counted["tokens"]), 2048)
    assert api.post("/detokenize", tokens=counted["tokens"])["prompt"] == "The owl 🦉"
    assert api.post("/detokenize", 400, tokens=[-1])["error"]["param"] == "tokens"
