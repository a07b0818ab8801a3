"""The `args` of a Serve application."""

import pytest

from aviary.config.application import MODEL_LISTS, read_arguments
from aviary.config.service import digest_key, read_telemetry
from aviary.errors import SetupError

INLINE = {"engine_config": {"model_id": "birds/wren"}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "owl.yaml").write_text("engine_config: {model_id: birds/owl}")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read(**args):
    return read_arguments(args, MODEL_LISTS)


@pytest.mark.parametrize(
    ("args", "ids"),
    [
        ({"models": "owl.yaml"}, ["birds/owl"]),
        ({"models": INLINE}, ["birds/wren"]),
        ({"models": ["owl.yaml", INLINE, "hub/lark"]}, ["birds/owl", "birds/wren", "hub/lark"]),
        ({"models": {"birds--owl": "./owl.yaml"}}, ["birds/owl"]),
        (
            {"models": [], "embedding_models": "owl.yaml", "llm_configs": [INLINE]},
            ["birds/owl", "birds/wren"],
        ),
    ],
)
def test_the_ways_to_list_models(args, ids):
    assert [config.model_id for config in read(**args).models] == ids


def test_settings_may_be_text_as_serve_run_gives_them(folder):
    service = read(
        models=INLINE, routers="2", cors_origins="http://a, http://b", state="kept", revision=3
    ).service
    assert (service.routers, service.cors_origins) == (2, ("http://a", "http://b"))
    assert service.state_folder == folder / "kept"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "args: models: give a model file's path"),
        ({"model": INLINE}, "args: model: this application takes `models`"),
        ({"modles": INLINE}, "did you mean 'models'"),
        ({"models": INLINE, "routers": 0}, "routers: must be greater than or equal to 1"),
        ({"models": INLINE, "keys": ["secret"]}, "Ray logs the arguments"),
        ({"models": INLINE, "grpc_port": 9000}, "grpc_options"),
        ({"models": {"birds/lark": "owl.yaml"}}, "'birds/lark' names a file whose model_id is 'birds/owl'"),
        ({"models": {"engine_confg": {"model_id": "a"}}}, "did you mean 'engine_config'"),
        ({"models": INLINE, "llm_configs": INLINE}, "already used"),
    ],
)
def test_mistakes_are_named(args, message):
    with pytest.raises(SetupError, match=message):
        read(**args)


def test_keys_come_from_where_it_is_built_and_from_the_head(folder, monkeypatch):
    monkeypatch.setenv("AVIARY_API_KEY", "shell")
    application = read(models=INLINE, api_keys="keys.yaml")
    monkeypatch.setenv("AVIARY_API_KEY", "head")
    with pytest.raises(SetupError, match=r"keys\.yaml"):  # It must not start open.
        application.complete_service("127.0.0.1")
    (folder / "keys.yaml").write_text("keys: [{key: shell, requests_per_minute: 5}]")
    service = application.complete_service("127.0.0.1")
    limits = {key.digest: key.requests_per_minute for key in (*service.keys, *service.key_file_content.keys)}
    assert limits == {digest_key(b"shell"): 5, digest_key(b"head"): None}


def test_traces_are_off_without_an_endpoint_and_refuse_grpc(monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "birds")
    assert read_telemetry() == {}
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4317")
    assert read_telemetry()["OTEL_SERVICE_NAME"] == "birds"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(SetupError, match="OTLP over HTTP"):
        read_telemetry()
