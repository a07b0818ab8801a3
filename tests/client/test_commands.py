import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from aviary import sdk
from aviary.cli.client.output import harmless
from aviary.cli.main import app
from aviary.client.files import read_prompts
from tests.support.service import AVIARY, eventually, free_port

WREN, LARK = "birds/wren", "lark"


def aviary(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def answer(model, prompt):
    return sdk.completions(model, prompt).choices[0].message.content


def saved(name="aviary-output.json"):
    return json.loads(Path(name).read_text())


def test_models_and_metadata(monkeypatch, url):
    monkeypatch.setenv("AVIARY_SILENT", "0")
    listed = aviary("models")
    assert (listed.stdout, listed.stderr) == (f"{WREN}\n{LARK}\n", f"Using {url}/v1, from AVIARY_URL.\n")
    assert "Small and loud." in aviary("models", "--metadata").stdout
    cards = json.loads(aviary("metadata", "--model", LARK, "--model", WREN).stdout)
    assert [card["id"] for card in cards] == [LARK, WREN]


def test_query_saves_the_originals_format():
    Path("prompts.txt").write_text("One\n----\nTwo\nlines\n")
    printed = aviary("query", "--model", WREN, "--model", LARK, "--prompt-file", "prompts.txt").stdout
    assert list(saved()) == ["One", "Two\nlines"]
    for prompt, entries in saved().items():
        assert [(e["model"], e["result"]) for e in entries] == [(m, answer(m, prompt)) for m in (WREN, LARK)]
        assert [entry["stats"]["usage"]["completion_tokens"] for entry in entries] == [20, 20]
        assert harmless(f"{LARK}:\n{entries[1]['result']}\n") in printed

    flags = ("--raw", "--max-tokens", "2", "--print-stats", "--output-file", "raw.json")
    printed = aviary("query", "-m", WREN, "--prompt", "a", "--prompt", "-", *flags, stdin="b\n").stdout
    assert list(saved("raw.json")) == ["a", "b"]
    assert printed.count('"object": "text_completion"') == printed.count('"completion_tokens": 2,') == 2


def test_query_keeps_the_answers_of_earlier_runs():
    for prompt in "abc":
        printed = aviary("query", "-m", WREN, "-p", prompt).stderr
    assert "aviary-output.2.json" in printed
    assert [list(saved(f"aviary-output{number}.json")) for number in (".1", ".2", "")] == [
        ["a"],
        ["b"],
        ["c"],
    ]


def test_query_loses_nothing_to_a_failure():
    result = aviary("query", "-m", "dodo", "-m", WREN, "-p", "Hi", status=1)
    assert "'dodo' does not exist" in result.stderr
    assert [entry["model"] for entry in saved()["Hi"]] == [WREN]
    aviary("query", "-m", "dodo", "-p", "Other", status=1)
    assert list(saved()) == ["Hi"]
    for name in ("missing/out.json", "aviary-output.json/out.json", "."):
        result = aviary("query", "-m", WREN, "-p", "Hi", "--output-file", name, status=1)
        assert (result.stdout, "cannot be written" in result.stderr) == ("", True)
    assert "not UTF-8" in aviary("query", "-m", WREN, "-p", "-", stdin=b"caf\xe9", status=1).stderr
    result = aviary("query", "-m", WREN, "--prompt-file", "aviary-output.json", status=1)
    assert "also the input" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_as_people_save_it(encoding):
    (path := Path("prompts.txt")).write_bytes(
        "----\r\nCafé?\r\n\r\n------- \r\nA\r\nB\r\n----\r\n".encode(encoding)
    )
    assert read_prompts(path, "----") == ["Café?", "A\nB"]


@pytest.mark.parametrize(
    ("flag", "content", "words"),
    [
        ("--prompt-file", "a\né".encode("latin-1"), "input:2: not UTF-8"),
        ("--prompt-file", b"----\n", "no prompt"),
        ("--input-file", b'{\n"a": [,]}', "input:2: not valid JSON"),
        ("--input-file", b"[" * 100_000, "as `aviary query` writes them"),
        ("--input-file", b'{"Hi": [{"model": "a"}]}', "'Hi' needs a list of answers"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_explained(flag, content, words):
    Path("input").write_bytes(content)
    command = ("query", "-m", WREN) if flag == "--prompt-file" else ("evaluate",)
    assert words in aviary(*command, flag, "input", status=1).stderr


def test_stream_prints_the_answer_and_its_last_chunk():
    printed = aviary("stream", "--model", WREN, "--prompt", "Hi", "--print-stats").stdout
    text = harmless(answer(WREN, "Hi"))
    assert printed.startswith(text)
    assert json.loads(printed.removeprefix(text))["usage"]["completion_tokens"] == 20


def test_a_model_cannot_drive_the_terminal(stranger):
    stranger.reply = lambda _: stranger.says("\x1b]0;x\x07\ta\r\nb\rc 👩\u200d🚀")
    printed = aviary("query", "--url", stranger.url, "-m", "any", "-p", "Hi").stdout
    assert printed == "any:\n\\x1b]0;x\\x07\ta\nb\\rc 👩\u200d🚀\n"


def test_a_served_model_can_judge():
    aviary("query", "-m", WREN, "-m", LARK, "-p", "Hi")
    assert "Choose a judge with --evaluator" in aviary("evaluate", status=1).stderr
    assert re.search(r"Model +Rank +Response", aviary("evaluate", "--evaluator", LARK).stdout)
    entries = saved("evaluation-output.json")["Hi"]
    assert [list(entry) for entry in entries] == [["model", "result", "rank"]] * 2
    assert sorted(entry["rank"] for entry in entries) == [1, 2]


@pytest.mark.parametrize("gpt4", [False, True])
def test_a_judge_elsewhere_without_schemas_ranks_blind(monkeypatch, stranger, gpt4):
    def prefer_short(body):
        if "response_format" in body:
            return 400, '{"error": {"message": "No schemas."}}'
        answers = re.findall(r"<answer (\w)>\n(.*)", body["messages"][0]["content"])
        ranking = json.dumps(
            {"ranking": [label for label, text in sorted(answers, key=lambda pair: pair[1])]}
        )
        return stranger.says("No idea." if "x" * 9 in str(answers) else f"Here:\n```json\n{ranking}\n```")

    stranger.reply = prefer_short
    lengths = {"p": (3, 1, 2), "unranked": (9, 1), "q": (2, 2, 5), "r": (4,)}
    answers = {
        prompt: [{"model": f"bird-{index}", "result": "x" * size} for index, size in enumerate(sizes)]
        for prompt, sizes in lengths.items()
    }
    Path("in.json").write_text(json.dumps(answers))
    monkeypatch.setenv("OPENAI_BASE_URL", stranger.url)
    monkeypatch.setenv("GPT4_API_KEY" if gpt4 else "AVIARY_EVALUATOR_KEY", "theirs")
    judge = () if gpt4 else ("--evaluator", "owl", "--evaluator-url", stranger.url)
    result = aviary("evaluate", "--input-file", "in.json", "--evaluation-file", "out.json", *judge, status=1)
    assert "'unranked' was not ranked" in result.stderr
    ranks = {prompt: [entry["rank"] for entry in entries] for prompt, entries in saved("out.json").items()}
    assert ranks == {"p": [3, 1, 2], "q": [1, 1, 3], "r": [1]}
    heard = {(key, body["model"]) for _, key, body in stranger.heard}
    assert heard == {("Bearer theirs", "gpt-4" if gpt4 else "owl")}
    assert "bird-" not in str(stranger.heard)


def test_chat_keeps_its_turns():
    lines = [
        "Lost",
        "/clear",
        '"""One',
        '  two"""',
        f"/model {LARK}",
        "/etc/hosts",
        "/retry",
        "/save chat.json",
    ]
    aviary("chat", "-m", WREN, "--system", "Be brief.", stdin="\n".join(lines))
    turns = saved("chat.json")
    assert [turn["role"] for turn in turns] == ["system", "user", "assistant", "user", "assistant"]
    assert [turns[1]["content"], turns[3]["content"]] == ["One\n  two", "/etc/hosts"]
    expected = sdk.get_aviary_backend().call("/chat/completions", {"model": LARK, "messages": turns[:-1]})
    assert turns[-1]["content"] == expected["choices"][0]["message"]["content"]
    assert "File exists" in aviary("chat", "-m", WREN, stdin="/save chat.json", status=1).stderr
    assert f"{WREN}, {LARK}" in aviary("chat", status=1).stderr


def test_chat_takes_its_model_as_run_does():
    assert (
        aviary("chat", LARK, stdin="Hi\n").stdout
        == aviary("chat", "--model", LARK, stdin="Hi\n").stdout
        != ""
    )
    assert "Give one" in aviary("chat", LARK, "--model", WREN, status=1).stderr


@pytest.mark.usefixtures("endless_runs")
def test_chat_in_a_terminal_outlives_errors_and_ctrl_c():
    ours, theirs = pty.openpty()
    command = [AVIARY, "chat", "--max-tokens", "2000"]
    heeds_ctrl_c = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, **heeds_ctrl_c)
    screen = bytearray()

    def wait_for(pattern, then=""):
        def shown():
            while select.select([ours], [], [], 0)[0]:
                screen.extend(os.read(ours, 65536))
            return re.search(pattern.encode(), screen, re.DOTALL)

        eventually(shown)
        screen.clear()
        os.write(ours, then.encode())

    try:
        wait_for("Which model", "2\n")
        wait_for("Chatting with lark.*>>> ", "/nonsense\n")
        wait_for("no command /nonsense.*>>> ", "Hi\n")
        wait_for(r"Hi\r\n.{40}")
        chat.send_signal(signal.SIGINT)
        wait_for("Stopped.*>>> ", "/save chat.json\n")
        wait_for("Saved.*>>> ", "\x04")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)
    assert [turn["role"] for turn in saved("chat.json")] == ["user", "assistant"]


@pytest.mark.parametrize(
    "command",
    ["models", "metadata -m a", "query -m a -p b", "stream -m a -p b", "chat", "evaluate --evaluator a"],
)
def test_a_command_says_when_no_service_answers_and_imports_little(monkeypatch, command):
    Path("aviary-output.json").write_text(json.dumps({"p": [{"model": x, "result": x} for x in "ab"]}))
    monkeypatch.setenv("AVIARY_URL", url := f"http://127.0.0.1:{free_port()}")
    result = subprocess.run(
        [sys.executable, "-X", "importtime", AVIARY, *command.split()], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert f"Error: No service answers at {url}/v1. Start one with `aviary run`" in result.stderr
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers", "numpy", "fastapi", "aiohttp", "yaml", "rich"}


def test_a_missing_or_wrong_key_is_explained(monkeypatch):
    monkeypatch.delenv("AVIARY_TOKEN")
    assert "needs an API key. Put a valid one in AVIARY_TOKEN" in aviary("models", status=1).stderr
    for key, words in (("sk-wrong", "refused the API key"), ("sk-wrong…", "HTTP cannot carry")):
        said = aviary("models", "--api-key", key, status=1).stderr
        assert words in said
        assert "sk-wrong" not in said


def test_bash_completes_commands_and_served_models():
    script = """
        eval "$(_AVIARY_COMPLETE=source_bash aviary)"
        try() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _aviary_completion aviary; echo "${COMPREPLY[@]}"; }
        try aviary eval
        try aviary chat --model bi
    """
    env = os.environ | {"PATH": f"{Path(AVIARY).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == f"evaluate\n{WREN}\n"
