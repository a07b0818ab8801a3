"""Checks the Aviary in the virtual environment $INSTALLED, from outside the checkout. run.sh calls this."""

import io
import json
import os
import re
import subprocess
import wave
from base64 import b64encode
from pathlib import Path

import httpx
import pytest
from PIL import Image

from aviary.config.catalog import catalog_files
from aviary.kernels.select import instruction_sets
from tests.support import checkpoints, service
from tests.support.engines import model_file
from tests.support.paths import ROOT

VENV = Path(os.environ["INSTALLED"])
(PACKAGE,) = VENV.glob("lib/*/site-packages/aviary")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(service, "AVIARY", str(VENV / "bin/aviary"))


def test_it_has_every_file_and_no_kernels_meant_for_tests():
    listing = subprocess.check_output(
        ["git", "ls-tree", "-r", "--name-only", "HEAD:aviary"], cwd=ROOT, text=True
    )
    assert [name for name in listing.split() if not (PACKAGE / name).is_file()] == []
    assert not list(PACKAGE.glob("kernels/*emulated*"))


def test_its_dependencies_cover_every_module():
    paths = [path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py")]
    names = [".".join(path.parts).removesuffix(".__init__") for path in paths if path.name != "__main__"]
    # Triton comes with the builds of torch that have a use for it, and JAX with the tpu extra.
    code = "for name in sys.argv[1:]:\n try: __import__(name)\n except ImportError as e: print(e.name)"
    missing = subprocess.check_output([VENV / "bin/python", "-c", f"import sys\n{code}", *names], text=True)
    assert set(missing.split()) <= {"triton", "jax"}


def test_it_serves_as_the_image_does(tmp_path, smol):
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    health, command = map(json.loads, re.findall(r"CMD (\[.*\])", dockerfile))
    with service.Service(tmp_path, {"AVIARY_STATE": str(tmp_path / "state")}) as running:
        assert running.command("catalog").split() == list(catalog_files())
        running.start(command[command.index("--model") + 1])
        subprocess.run([part.replace(":8000", f":{running.port}") for part in health], check=True)

        question = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = running.client().chat.completions.create(
            model=checkpoints.SMOL, messages=question, temperature=0, max_tokens=16, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        tool = {"name": "say", "parameters": {"type": "object", "properties": {"city": {"enum": ["Paris"]}}}}
        called = running.client().chat.completions.create(
            model=checkpoints.SMOL,
            messages=question,
            tools=[{"type": "function", "function": tool}],
            tool_choice="required",
            parallel_tool_calls=False,
        )
        assert called.choices[0].message.tool_calls[0].function.name == "say"
        (replica,) = running.report("status")["models"][checkpoints.SMOL]["replicas"]
        assert replica["workers"][0]["kernels"] == os.environ.get("KERNELS", instruction_sets()[0])

        page = httpx.get(f"{running.url}/explorer", follow_redirects=True, trust_env=False)
        files = re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', page.raise_for_status().text)
        assert files and all(httpx.get(page.url.join(name), trust_env=False).is_success for name in files)

        running.process.terminate()
        assert running.process.wait(60) == 0, running.output


@pytest.mark.skipif(not os.environ.get("WITH_EXTRAS"), reason="only the wheel is installed with every extra")
def test_each_extra_works(tmp_path, tiny):
    on_jax = model_file(
        tiny, "jax", runner="jax", policy={"max_total_tokens": 64, "max_batch_prefill_tokens": 8}
    )
    with service.Service(tmp_path) as running:
        running.start(on_jax, "SmolVLM-256M-Instruct", "whisper-tiny", flags=["--embedded"])
        client, picture, recording = running.client(), io.BytesIO(), io.BytesIO()
        assert client.completions.create(model="jax", prompt="Owl", max_tokens=2).usage.completion_tokens
        Image.new("RGB", (64, 64), "red").save(picture, "PNG")
        image = {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{b64encode(picture.getvalue()).decode()}"},
        }
        messages = [{"role": "user", "content": [image, {"type": "text", "text": "What colour is it?"}]}]
        answer = client.chat.completions.create(
            model="HuggingFaceTB/SmolVLM-256M-Instruct", messages=messages, temperature=0, max_tokens=20
        )
        assert "red" in answer.choices[0].message.content.lower()
        with wave.open(recording, "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes(bytes(32000))
        asked = {
            "model": "openai/whisper-tiny",
            "file": ("silence.wav", recording.getvalue()),
            "response_format": "verbose_json",
        }
        assert client.audio.transcriptions.create(**asked).duration == pytest.approx(1, abs=0.1)
