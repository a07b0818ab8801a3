"""The adapter on a plain gRPC server. tests/serving/test_drop_in.py has it behind Serve."""

from pathlib import Path

import grpc
import pytest
from grpc_tools import protoc

from aviary.api.jetstream import stubs
from aviary.api.jetstream.orchestrator import Orchestrator
from aviary.api.servers import serving_grpc
from aviary.config.service import ApiKey, digest_key
from tests.support.adapters import make_adapter
from tests.support.checkpoints import END_TOKENS
from tests.support.engines import job, make_engine, model_file, run, tokenizer_of
from tests.support.local import ThreadBackend, entered, with_state

PROMPT = "The heron stood"


class CountingBackend(ThreadBackend):
    tokenized = 0

    async def tokenize(self, *arguments):
        CountingBackend.tokenized += 1
        return await super().tokenize(*arguments)


@pytest.fixture(scope="module")
def channel(tiny, tmp_path_factory):
    wren = {"model_id": "wren", "hf_model_id": str(make_adapter(tmp_path_factory.mktemp("wren"), tiny))}
    wild = {"generate_kwargs": {"temperature": 50, "seed": 3}}
    backend = CountingBackend(
        model_file(tiny, lora_adapters=[wren]), model_file(tiny, "wild", generation=wild)
    )
    keys = ApiKey(digest=digest_key(b"sk-all")), ApiKey(digest=digest_key(b"sk-one"), models=("tiny",))
    keys += (ApiKey(digest=digest_key(b"sk-two-a-minute"), requests_per_minute=2),)
    with (
        with_state(backend, keys=keys, max_body_bytes=100_000) as (opened, service),
        entered(serving_grpc(Orchestrator(opened, service), "127.0.0.1:0", service.max_body_bytes)) as port,
        grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield channel


def decode(channel, model="tiny", key="sk-all", raw=None, **fields):
    """Return each sample's text and tokens."""
    call = channel.unary_stream(f"/{stubs.SERVICE}/Decode", None, stubs.DecodeResponse.FromString)
    metadata = [("model", model), ("authorization", f"Bearer {key}")]
    message = raw or stubs.DecodeRequest(**{"max_tokens": 12} | fields).SerializeToString()
    rows = [response.stream_content.samples for response in call(message, metadata=metadata, timeout=60)]
    return [
        ("".join(part.text for part in parts), [token for part in parts for token in part.token_ids])
        for parts in zip(*rows, strict=True)
    ]


def test_every_form_of_prompt_gets_the_engines_greedy_answer(channel, tiny):
    bos, *tokens = tokenizer_of(tiny).encode(PROMPT)
    [expected] = run(make_engine(tiny, threads=1), job([bos, *tokens], 12, temperature=0))
    for fields in (
        {"text_content": {"text": PROMPT}},
        {"text_content": {"text": f"<s>{PROMPT}"}, "has_bos": True},
    ):
        assert decode(channel, **fields) == [(expected.text, expected.tokens)]
    for prompt in (tokens, [bos, *tokens]):
        assert decode(channel, token_content={"token_ids": prompt}) == [("", expected.tokens)]
    assert decode(channel, token_content={"token_ids": tokens}, has_bos=True) != [("", expected.tokens)]


def test_the_file_sets_the_sampling_and_the_end_token_is_not_sent(channel):
    [(_, tokens)] = decode(channel, "wild", text_content={"text": PROMPT}, max_tokens=0)
    assert 12 < len(tokens) < 2000
    assert not set(tokens) & set(END_TOKENS)


def test_several_samples_differ(channel):
    assert (
        len({tuple(tokens) for _, tokens in decode(channel, text_content={"text": PROMPT}, num_samples=3)})
        > 1
    )


def test_an_adapter_is_chosen_by_field_or_by_metadata(channel):
    prompt = {"text_content": {"text": PROMPT}}
    adapted = decode(channel, lora_adapter_id="wren", **prompt)
    assert adapted == decode(channel, "wren", **prompt) != decode(channel, **prompt)


def test_a_key_with_one_model_need_not_name_it(channel):
    prompt = {"text": PROMPT}
    assert decode(channel, "", "sk-one", text_content=prompt) == decode(channel, text_content=prompt)


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"key": "sk-wrong"}, "UNAUTHENTICATED", "not valid"),
        ({"model": ""}, "NOT_FOUND", "as `model: ID`. The models are: tiny, wren, wild."),
        ({"model": "wild", "key": "sk-one"}, "NOT_FOUND", "does not exist"),
        ({"lora_adapter_id": "wren", "key": "sk-one"}, "NOT_FOUND", "has no adapter 'wren'. It has none."),
        ({"lora_adapter_id": "🦉" * 5000}, "NOT_FOUND", "has no adapter"),
        ({"text_content": None}, "INVALID_ARGUMENT", "Set text_content or token_content"),
        ({"max_tokens": -1}, "INVALID_ARGUMENT", "max_tokens"),
        ({"num_samples": 129}, "INVALID_ARGUMENT", "between 0 and 128"),
        ({"text_content": None, "token_content": {"token_ids": [-4]}}, "INVALID_ARGUMENT", "token id -4"),
        ({"text_content": {"text": "owl " * 5000}}, "INVALID_ARGUMENT", "maximum context length"),
        ({"text_content": {"text": "x" * 100_001}}, "RESOURCE_EXHAUSTED", "limit of 100,000 bytes"),
        ({"raw": b"\xff\xff"}, "INVALID_ARGUMENT", "not a DecodeRequest"),
    ],
)
def test_mistakes_get_a_status_and_a_reason(channel, fields, code, words):
    with pytest.raises(grpc.RpcError) as caught:
        decode(channel, **{"text_content": {"text": PROMPT}} | fields)
    assert caught.value.code().name == code
    assert words in caught.value.details()


def test_a_call_counts_once_and_one_over_the_limit_is_not_even_tokenized(channel):
    fields = {"key": "sk-two-a-minute", "text_content": {"text": PROMPT}, "has_bos": True}
    assert decode(channel, **fields) == decode(channel, **fields)
    before = CountingBackend.tokenized
    with pytest.raises(grpc.RpcError, match="2 requests a minute"):
        decode(channel, **fields)
    assert CountingBackend.tokenized == before


def test_health_needs_no_key(channel):
    check = channel.unary_unary(f"/{stubs.SERVICE}/HealthCheck", None, stubs.HealthCheckResponse.FromString)
    assert check(b"").is_live
    assert check(b"", metadata=[("model", "tiny")]).is_live
    with pytest.raises(grpc.RpcError, match="no such model"):
        check(b"", metadata=[("model", "dodo")])


def test_the_descriptor_is_compiled_from_the_proto(tmp_path):
    root, source = Path(__file__).parents[2], "aviary/api/jetstream/jetstream.proto"
    assert protoc.main(["protoc", f"-I{root}", f"-o{tmp_path / 'out'}", str(root / source)]) == 0
    assert (tmp_path / "out").read_bytes() == (root / source).with_suffix(".binpb").read_bytes()
