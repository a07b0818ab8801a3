"""Runs the files and commands of docs/gateway.md and docs/migrating.md, in front of a scripted upstream."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import ollama

from tests.support.ggufs import write_gguf
from tests.support.markdown import steps
from tests.support.ollama_store import store_model
from tests.support.paths import ROOT
from tests.support.service import AVIARY, Service, eventually
from tests.support.upstream import WORDS, refusing
from tests.support.wire import user


def start_example(service, name):
    """Save the migration page's file of that name, and run the command that names it."""
    page = (ROOT / "docs/migrating.md").read_text()
    [text], [command] = (
        re.findall(rf"(?s)\n(# {name}\n.*?)```", page),
        re.findall(rf"aviary run (.* {name})\n", page),
    )
    (service.folder / name).write_text(text)
    return service.start(flags=[*re.sub(r"--port \d+", "", command).split()[:-1], str(service.folder / name)])


def test_the_gateway_guide_can_be_followed(tmp_path, upstream):
    printed = ""
    with Service(tmp_path, {"PATH": f"{Path(AVIARY).parent}:{os.environ['PATH']}"}) as service:
        for command in steps(ROOT / "docs/gateway.md"):
            command = command.replace("http://127.0.0.1:8001", upstream.url).replace(
                ":8000", f":{service.port}"
            )
            match shlex.split(command):
                case ["export", assignment]:
                    service.env.update([assignment.split("=")])
                case ["aviary", "run", *flags, file]:
                    service.start(flags=[*flags, str(tmp_path / file)])
                case _:
                    printed += subprocess.check_output(
                        ["bash", "-c", command], cwd=tmp_path, env=service.env, text=True
                    )
    assert printed.count("".join(WORDS)) == 2 and re.search(r"far .* 0\.0000168", printed), printed
    assert upstream.seen["Qwen/Qwen3-8B"][0].headers["authorization"] == "Bearer sk-far"


def test_the_litellm_file_serves_shares_falls_back_and_prices(tmp_path, upstream):
    env = dict.fromkeys(("AZURE_API_BASE", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"), upstream.url)
    env |= {f"{name}_API_KEY": f"sk-{name}" for name in ("AZURE", "OPENAI", "ANTHROPIC")}
    with Service(tmp_path, env | {"LITELLM_MASTER_KEY": "sk-master"}) as service:
        models = start_example(service, "litellm.yaml").status()["models"]
        assert all(model["remote"]["url"].startswith(upstream.url) for model in models.values())
        api = service.api("gpt-4o", "sk-master")
        assert service.api("gpt-4o").chat("Hi", 401)
        assert {api.chat(str(number))["model"] for number in range(60)} == {"gpt-4o/1", "gpt-4o/2"}
        azure, openai = upstream.seen["my-gpt-4o"], upstream.seen["gpt-4o"]
        assert (azure[0].path, azure[0].headers["authorization"]) == (
            "/openai/v1/chat/completions",
            "Bearer sk-AZURE",
        )
        assert openai[0].headers["authorization"] == "Bearer sk-OPENAI"
        cost = len(azure) * (21 * 25 + 7 * 100) / 1e7
        eventually(lambda: cost in [row["cost"] for row in api.get("/v1/usage")["data"]], 5)
        upstream.scripts["my-gpt-4o"] = upstream.scripts["gpt-4o"] = refusing(503)
        assert api.chat("Hi", seed=1)["model"] == "claude"
        assert upstream.seen["claude-sonnet-4-5"][0].headers["x-api-key"] == "sk-ANTHROPIC"


def test_the_modelfile_serves_a_model_of_ollamas_store(tmp_path, tiny):
    weights = write_gguf(tiny, tmp_path / "tiny.gguf").read_bytes()
    store_model(
        tmp_path / "store", "registry.ollama.ai/library/llama3.2/3b", model=weights, params={"top_k": 7}
    )
    with Service(tmp_path, {"OLLAMA_MODELS": str(tmp_path / "store")}) as service:
        client, api = ollama.Client(start_example(service, "tutor.Modelfile").url), service.api("tutor")
        answer = client.chat("tutor:latest", user("Why?"), options={"num_predict": 4})
        prompt = api.post(
            "/detokenize", tokens=(tokens := api.post("/tokenize", messages=user("Why?"))["tokens"])
        )
        assert "You are a patient tutor." in prompt["prompt"] and answer.prompt_eval_count == len(tokens)
        shown = set(client.show("tutor").parameters.splitlines())
        assert shown == {"temperature 0.2", "top_k 7", 'stop "Student:"', "num_ctx 512"}
