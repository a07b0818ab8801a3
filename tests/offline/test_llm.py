import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import yaml
from transformers import AutoTokenizer

import aviary
from aviary.errors import ContextTooLong
from tests.support.engines import model_file, reference_model
from tests.support.local import ThreadBackend, serving
from tests.support.service import is_running
from tests.support.wire import Api, saying, user

SEEDED = {"seed": 7, "max_tokens": 24, "temperature": 0.9}
LONG = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
PROMPTS = ["The heron", "A wren and a lark"]


@pytest.fixture(scope="module")
def llm(tiny):
    with aviary.LLM(model_file(tiny, deployment={"max_ongoing_requests": 4})) as llm:
        yield llm


def children():
    return set(psutil.Process().children(recursive=True))


def workers_among(processes):
    """A worker has the command line of the process that forked it."""
    forked = {each for each in processes if any("launchers.forker" in word for word in each.cmdline())}
    return [each for each in forked if each.parent() in forked]


def check_outlives(llm, worker, wanted):
    llm.add_request("Hi", **LONG)
    updates = [update for _ in range(5) for update in llm.step()]
    assert llm.has_unfinished_requests()
    worker.kill()
    while llm.has_unfinished_requests():
        updates += llm.step()
    assert ("".join(update.text for update in updates), updates[-1].finish_reason) == (wanted, "length")


def test_the_package_and_the_class_import_neither_torch_nor_ray():
    code = "import aviary, sys; aviary.LLM; print({'torch', 'ray', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_seeded_request_gives_the_text_that_http_gives(llm, tiny):
    with serving(ThreadBackend(model_file(tiny))) as url:
        api = Api(url, "tiny")
        [result] = llm.generate("The heron", n=3, **SEEDED)
        choices = api.complete("The heron", n=3, **SEEDED)["choices"]
        assert [(o.text, o.finish_reason) for o in result.outputs] == [
            (choice["text"], choice["finish_reason"]) for choice in choices
        ]
        assert llm.generate("The heron", seed=1)[0].text == api.text("The heron", seed=1)
        for given in ("Hi", ["Hi"], user("Hi"), [user("Hi")]):
            assert [each.text for each in llm.chat(given, **SEEDED)] == [
                api.message("Hi", **SEEDED)["content"]
            ]


def test_results_keep_the_order_and_the_prompts(llm, capsys):
    prompts = [f"Bird {n}" for n in range(30)]
    lengths = [{"max_tokens": 30 - n} for n in range(30)]
    results = llm.generate(iter(prompts), per_prompt=lengths, ignore_eos=True)
    assert [result.prompt for result in results] == prompts
    assert [len(result.outputs[0].token_ids) for result in results] == list(range(30, 0, -1))
    assert "30/30" in (bar := capsys.readouterr().err) and "tokens/s" in bar
    assert llm.generate([], progress=False) == [] and capsys.readouterr().err == ""


def test_token_ids_go_in_and_come_out(llm):
    [both] = llm.generate("The heron", logprobs=2, **SEEDED)
    ids, output = both.prompt_token_ids, both.outputs[0]
    for given in (ids, [ids], torch.tensor([ids]), [torch.tensor(ids)], list(torch.tensor(ids))):
        [result] = llm.generate(given, output="token_ids", **SEEDED)
        assert (result.text, result.outputs[0].token_ids) == (None, output.token_ids)
    [result] = llm.generate("The heron", output="text", **SEEDED)
    assert (result.text, result.outputs[0].token_ids) == (both.text, None)
    assert len(output.logprobs) == len(output.token_ids) and {*map(len, output.top_logprobs)} == {2}


def test_beams_come_best_first_as_over_http(llm, tiny):
    beams = {"beam_width": 4, "n": 3, "max_tokens": 8, "length_penalty": 0.5}
    with serving(ThreadBackend(model_file(tiny))) as url:
        wanted = [choice["text"] for choice in Api(url, "tiny").complete("The heron", **beams)["choices"]]
    assert [output.text for output in llm.generate("The heron", **beams)[0].outputs] == wanted
    assert len(set(wanted)) == 3


def test_constraints_and_tools_work(llm):
    assert llm.chat("Hi", **saying("a lark"))[0].text == "a lark"
    tool = {"type": "function", "function": {"name": "feed", "parameters": {"const": {"seeds": 4}}}}
    choice = {"type": "function", "function": {"name": "feed"}}
    [output] = llm.chat("Hi", tools=[tool], tool_choice=choice, max_tokens=200, seed=1)[0].outputs
    assert (output.finish_reason, output.tool_calls[0]["function"]["name"]) == ("tool_calls", "feed")


def test_mistakes_are_named_before_anything_runs(llm, tiny):
    with pytest.raises(ContextTooLong, match=r"Prompt 1: .*2048"):
        llm.generate(["Hi", "heron " * 5000])
    mistakes = {
        "temprature is not known": lambda: llm.generate("Hi", temprature=1),
        "stream does not apply": lambda: llm.generate("Hi", stream=True),
        "Use `chat`": lambda: llm.generate(user("Hi")),
        "must be a text": lambda: llm.generate(["Hi", None]),
        "output must be": lambda: llm.generate("Hi", output="tokens"),
        "no adapter 'owl'": lambda: llm.generate("Hi", adapter="owl"),
        "dtype": lambda: aviary.LLM(tiny, dtype="int3"),
        "needs its tokenizer": lambda: aviary.LLM(reference_model(tiny)),
        "no such file": lambda: aviary.LLM("absent.yaml"),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(aviary.AviaryError, match=words):
            mistake()


def test_steps_add_up_to_the_whole_and_can_be_mixed_with_generate(llm):
    texts = {
        llm.add_request("The heron", **SEEDED): "",
        llm.add_request(user("Hi"), request_id=0, **SEEDED): "",
    }
    doomed = llm.add_request("Owl", max_tokens=1000, ignore_eos=True)
    with pytest.raises(aviary.AviaryError, match="still unfinished"):
        llm.add_request("Hi", request_id=0)
    updates = llm.step()
    llm.abort(doomed)
    llm.abort(doomed)
    wholes = [llm.generate("The heron", **SEEDED)[0].text, llm.chat("Hi", **SEEDED)[0].text]
    updates = [update for update in updates if update.request_id != doomed]
    while llm.has_unfinished_requests():
        updates += llm.step()
    for update in updates:
        texts[update.request_id] += update.text
    assert list(texts.values()) == wholes
    assert sum(update.finish_reason is not None for update in updates) == 2 and llm.step() == []


def test_ctrl_c_leaves_the_model_usable(llm):
    before = llm.generate(PROMPTS, **SEEDED)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            llm.generate(PROMPTS * 100, max_tokens=2000, ignore_eos=True)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert llm.generate(PROMPTS, **SEEDED) == before


def test_a_model_in_memory_generates_what_transformers_does(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("AVIARY_CACHE", str(tmp_path))
    model, tokenizer = reference_model(tiny), AutoTokenizer.from_pretrained(tiny)
    inputs = tokenizer("The heron", return_tensors="pt")
    wanted = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0].tolist()
    with aviary.LLM(model, tokenizer) as llm:
        [result] = llm.generate("The heron", max_tokens=12, temperature=0)
    assert result.prompt_token_ids + result.outputs[0].token_ids == wanted
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(aviary.AviaryError, match="closed"):
        llm.generate("Hi")


def test_closing_gives_the_memory_back(llm, smol):
    def used():
        return psutil.Process().memory_info().rss

    before = used()
    with aviary.LLM(smol) as larger:
        assert "Paris" in larger.chat("What is the capital of France?", temperature=0, max_tokens=12)[0].text
        taken = used() - before
    assert taken > 250e6 and used() - before < taken / 5


def test_an_isolated_model_gives_the_same_and_outlives_its_process(llm, tiny, tmp_path):
    (path := tmp_path / "tiny.yaml").write_text(yaml.safe_dump(model_file(tiny)))
    others = children()
    with aviary.LLM(path, isolated=True) as isolated:
        [child] = workers_among(children() - others)
        assert isolated.generate(PROMPTS, **SEEDED) == llm.generate(PROMPTS, **SEEDED)
        with pytest.raises(ContextTooLong):
            isolated.generate("heron " * 5000)
        check_outlives(isolated, child, llm.generate("Hi", **LONG)[0].text)
    assert not children() - others  # What earlier tests left may have ended meanwhile.


def test_a_step_is_one_batch_and_nothing_runs_between_steps(llm):
    llm.add_request("Wait", request_id="paced", ignore_eos=True, **SEEDED)  # New, so it gets no drafts.
    for _ in range(3):
        time.sleep(0.1)
        assert [len(update.token_ids) for update in llm.step()] == [1]
    llm.abort("paced")


def test_a_prompt_takes_full_steps_beside_an_answer(llm):
    llm.add_request("Go on", request_id="answer", max_tokens=50, ignore_eos=True)
    while not llm.step():
        pass
    llm.add_request([10 + at * 7 % 300 for at in range(400)], request_id="prompt", max_tokens=1)
    updates = [update for _ in range(3) for update in llm.step()]  # Beside a stream, it takes four or more.
    assert {update.request_id for update in updates} == {"answer", "prompt"}
    llm.abort("answer")


def test_a_model_that_is_dropped_or_left_open_ends_its_worker(tiny):
    code = f"""
import aviary, psutil
aviary.LLM({str(tiny)!r}, isolated=True).generate("Hi")
assert not psutil.Process().children()
left_open = aviary.LLM({str(tiny)!r})
left_open.add_request("Hi")
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="children"),
        pytest.param(
            {"runtime_env": {"config": {"setup_timeout_seconds": 60}}},
            id="ray",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_two_workers_give_the_same_and_outlive_the_loss_of_one(tiny, settings):
    with aviary.LLM(tiny, dtype="float32") as single:
        wanted = single.generate(["Hi", *PROMPTS], **LONG)
    others = children()
    with aviary.LLM(tiny, dtype="float32", num_workers=2, settings={"engine_config": settings}) as sharded:
        assert sharded.generate(["Hi", *PROMPTS], **LONG) == wanted
        workers = workers_among(children() - others)
        assert len(workers) == 2
        check_outlives(sharded, workers[1], wanted[0].text)
        processes = children() - others
    assert [process for process in processes if is_running(process.pid)] == []
