"""The check that every test's answers go through."""

import json

import jsonschema_rs
import pydantic
import pytest

from tests.support.conformance import DESCRIPTION, check_answer
from tests.support.wire import user


def check(route, body, status=200):
    check_answer(route, status, "application/json", json.dumps(body).encode())


@pytest.mark.skipif(not DESCRIPTION.exists(), reason="needs openai/openapi.json.gz in TEST_DATA")
def test_bodies_are_held_to_openais_description_as_well_as_the_sdks_types():
    error = {"message": "No owls.", "type": "invalid_request_error"}
    check("POST /v1/completions", {"error": error | {"param": None, "code": None}}, 400)
    with pytest.raises(jsonschema_rs.ValidationError):
        check("POST /v1/completions", {"error": error}, 400)


def test_a_missing_field_or_a_loose_type_is_found(api):
    message = api.post("/v1/messages", messages=user("owl"), max_tokens=1)
    response = api.post("/v1/responses", input="owl", max_output_tokens=1)
    with pytest.raises(pydantic.ValidationError):
        check("POST /v1/messages", message | {"usage": message["usage"] | {"output_tokens": "1"}})
    del message["container"], response["completed_at"]
    with pytest.raises(jsonschema_rs.ValidationError, match="container"):
        check("POST /v1/messages", message)
    with pytest.raises(AssertionError, match="completed_at"):
        check("POST /v1/responses", response)
