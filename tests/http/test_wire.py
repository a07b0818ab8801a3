import jsonschema
import pytest

from tests.support.wire import DESCRIPTION, check_shape


@pytest.mark.skipif(not DESCRIPTION.exists(), reason="needs openai/openapi.json.gz in TEST_DATA")
def test_bodies_are_held_to_openais_description_as_well_as_the_sdks_types():
    error = {"message": "No owls.", "type": "invalid_request_error"}
    check_shape({"error": error | {"param": None, "code": None}})
    with pytest.raises(jsonschema.ValidationError):
        check_shape({"error": error})
