"""Sends a Work to a server or to a batch command, and counts the work in the replies."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx

from benchmarks.features.hosted.replies import CHAT, COMPLETIONS, TRANSCRIPTIONS, count_reply, total
from benchmarks.features.processes import TIMEOUT_S
from benchmarks.features.run_setup import Unavailable

# A server may close an idle connection just as it wakes from a pause, so none is kept.
http = httpx.Client(timeout=TIMEOUT_S, limits=httpx.Limits(max_keepalive_connections=0), trust_env=False)


def is_healthy(url):
    with suppress(httpx.TransportError):
        return http.get(url).is_success
    return False


def post(url, body):
    """Return a route's JSON reply."""
    if url.endswith(TRANSCRIPTIONS):
        files = {"file": Path(body["file"]).read_bytes()}
        response = http.post(url, data={"model": body["model"]}, files=files)
    else:
        response = http.post(url, json=body)
    if not response.is_success:
        raise Unavailable(f"{response.status_code} {response.text}")
    return response.json()


def ask_server(base_url, model, work, *, translate=dict, count=count_reply):
    """Send all the requests at once. `translate` puts a body into the server's own words."""
    bodies = [translate(body) | {"model": model.asked_as} for body in work.bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        return total(pool.map(lambda body: count(work.url, post(base_url + work.url, body)), bodies))


def _as_chat(body):
    """Make the prompt a system message, since the template's own would be a prefix for caches to find."""
    chat = {name: value for name, value in body.items() if name != "prompt"}
    if "logprobs" in body:
        chat |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    system = {"role": "system", "content": body["prompt"]}
    return chat | {"messages": [system, {"role": "user", "content": "Go on."}]}


def ask_batch(setup, run, model, work, *, translate=dict):
    """Write the requests in OpenAI's batch format, call `run` with that file and the output's, and read it.

    Completions are sent as chats, since `vllm run-batch` has only those.
    """
    url, bodies = (CHAT, map(_as_chat, work.bodies)) if work.url == COMPLETIONS else work
    source, target = setup.folder / "requests.jsonl", setup.folder / "replies.jsonl"
    target.unlink(missing_ok=True)
    with source.open("w") as file:
        for number, body in enumerate(bodies):
            request = {"method": "POST", "url": url, "body": translate(body) | {"model": model.asked_as}}
            print(json.dumps({"custom_id": str(number)} | request), file=file)
    run(str(source), str(target))
    with target.open() as file:
        records = list(map(json.loads, file))
    for record in records:
        if record["error"] or record["response"]["status_code"] != httpx.codes.OK:
            raise Unavailable(str(record["error"] or record["response"]["body"]))
    return total(count_reply(url, record["response"]["body"]) for record in records)
