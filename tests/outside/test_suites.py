"""Other people's conformance suites, unchanged, on real models. They can reach nothing but the service."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import download
from tests.support.cut_off import run_beside, start_cut_off
from tests.support.engines import model_file
from tests.support.service import Service

pytestmark = pytest.mark.slow

# It wants Anthropic's cached tokens to be part of input_tokens, and the specification says that they are not.
AGAINST_THE_SPECIFICATION = {"messages-usage-cached-bound"}
# The model writes "Beta" where it is asked to repeat "beta", which is the stop sequence.
CAUSED_BY_THE_MODEL = {"messages-stop-reason"}


@pytest.fixture(scope="module")
def service(tmp_path_factory, smol):
    # The suites set no length, and so small a model may not stop.
    briefly = {"generate_kwargs": {"temperature": 0, "max_tokens": 200}}
    eye = download("HuggingFaceTB/SmolVLM-256M-Instruct")
    models = [model_file(folder, name, generation=briefly) for folder, name in ((smol, "wren"), (eye, "eye"))]
    with Service(tmp_path_factory.mktemp("service"), {"HF_HUB_OFFLINE": "1"}) as service:
        yield start_cut_off(service, *models)


@pytest.mark.parametrize("protocol", ["open-responses", "openai-chat", "anthropic"])
def test_llm_comply(service, tmp_path, protocol):
    def run(model, *flags):
        command = [str(Path(sys.executable).with_name("llm-comply")), "--json", "--format", protocol, *flags]
        command += [
            "--base-url",
            f"{service.url}/v1",
            "--api-key",
            "none",
            "--model",
            model,
            "--timeout",
            "200",
        ]
        report = json.loads(run_beside(service, tmp_path, command, may_fail=True))
        return {each["id"]: each for each in report["results"]}

    results = run("wren")
    [image] = [name for name in results if name.endswith("image-input")]
    results |= run("eye", "--filter", image)
    assert {name: each["errors"] for name, each in results.items() if each["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in results.values()) >= len(results) - 1


@pytest.mark.timeout(600)
def test_llmprobe(service, tmp_path):
    command = ["llmprobe", service.url, "--model", "wren", "--no-bench", "--no-save", "--json"]
    conformance = json.loads(run_beside(service, tmp_path, command, may_fail=True, timeout_s=580))[
        "conformance"
    ]
    failures = (failure for result in conformance["results"] for failure in result["failures"])
    failed = {failure["id"]: failure["message"] for failure in failures if failure["severity"] == "MUST"}
    assert failed.keys() <= AGAINST_THE_SPECIFICATION | CAUSED_BY_THE_MODEL, failed
    assert conformance["pct"] >= 99
