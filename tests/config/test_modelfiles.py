"""Ollama's Modelfiles, and the models in its store."""

import pytest

from aviary.config.loader import load_models, read_models
from aviary.engine.inputs.chat import apply_prompt_format
from aviary.errors import SetupError
from tests.support.ollama_store import store_model

LIBRARY = "registry.ollama.ai/library"
CHATML = (
    "{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n{{ end }}"
    "{{ if .Prompt }}<|im_start|>user\n{{ .Prompt }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n{{ .Response }}<|im_end|>\n"
)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(folder := tmp_path / "store"))
    parameters = {"stop": ["<a>", "<b>"], "temperature": 0.6, "top_k": 20}
    template = "{{ range .Messages }}{{ .Content }}{{ end }}"
    store_model(
        folder, f"{LIBRARY}/owl/3b", model=b"GGUF3", params=parameters, system="Hoot.", template=template
    )
    store_model(folder, f"{LIBRARY}/wren/latest", model=b"GGUF1", license="MIT")
    return folder


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, name="heron.Modelfile", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        [model] = read_models([tmp_path / name])
        return model

    return write_and_read


def test_a_stored_model_is_found_by_its_name_with_its_settings(store):
    owl, wren, tagged = (load_models([name])[0].engine_config for name in ("owl:3b", "wren", "wren:latest"))
    assert (owl.model_id, wren.model_id, tagged) == ("owl:3b", "wren", wren)
    assert owl.hf_model_id.startswith(f"{store}/blobs/sha256-") and owl.hf_model_id != wren.hf_model_id
    generation = owl.generation
    assert (generation.stopping_sequences, generation.default_system_message) == (("<a>", "<b>"), "Hoot.")
    assert generation.generate_kwargs.model_dump(exclude_none=True) == {"temperature": 0.6, "top_k": 20}
    assert load_models(["owl:70b"])[0].engine_config.hf_model_id is None  # It is taken for a Hub id.


def test_a_whole_store_is_served_but_for_what_cannot_be(store, caplog):
    store_model(store, "hf.co/ann/lark/Q8_0", model=b"GGUF2")
    store_model(store, f"{LIBRARY}/far/cloud")
    store_model(store, f"{LIBRARY}/cut/latest", model=b"GGUF4").write_text('{"layers": [{"digest": "../x"')
    assert {config.model_id for config in load_models([store])} == {"hf.co/ann/lark:Q8_0", "owl:3b", "wren"}
    assert "no GGUF file" in caplog.text and "is damaged" in caplog.text


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_a_modelfile_overrides_the_model_that_it_is_from(read, newline, encoding):
    text = (
        '# A comment\nfrom owl:3b\n\nPARAMETER  temperature 1\nparameter stop "User: "\nPARAMETER stop </s>\n'
        "PARAMETER num_ctx 4096\nPARAMETER num_predict -1\nPARAMETER num_gpu 99\nPARAMETER mirostat 0\n"
        'SYSTEM """You say "hoot".\n# Twice.\nFROM now on."""  \nLICENSE """MIT"""'
    )
    model = read(text.replace("\n", newline), encoding=encoding)
    engine = model.config.engine_config
    assert (engine.model_id, engine.scheduler.policy.max_total_tokens) == ("heron", 4096)
    assert engine.generation.generate_kwargs.model_dump(exclude_none=True) == {"temperature": 1, "top_k": 20}
    assert engine.generation.stopping_sequences == ("User: ", "</s>")
    assert engine.generation.default_system_message == 'You say "hoot".\n# Twice.\nFROM now on.'
    assert {key for key, what in model.changes if "dropped" in what} == {
        "TEMPLATE",
        "LICENSE",
        "PARAMETER num_gpu",
    }


def test_its_weights_may_be_a_path_or_on_the_hub_and_it_may_have_an_adapter(read, tmp_path):
    (tmp_path / "sql").mkdir()
    for name in ("my owl.gguf", "sql/adapter_config.json"):
        (tmp_path / name).touch()
    config = read("FROM ../my owl.gguf\nADAPTER ../sql", "egret/Modelfile").config
    assert config.served_ids == ("egret-base", "egret") and config.engine_config.source.endswith(
        "/my owl.gguf"
    )
    assert read("FROM hf.co/ann/owl-GGUF", "any-name").config.engine_config.source == "ann/owl-GGUF:Q4_K_M"


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (CHATML, "<|im_start|>system\nS<|im_end|>\n"
         "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\nB<|im_end|>\n"
         "<|im_start|>user\nC<|im_end|>\n<|im_start|>assistant\n"),
        ("[INST] <<SYS>>{{ .System }}<</SYS>> {{ .Prompt }} [/INST]",
         "[INST] <<SYS>>S<</SYS>> A [/INST]B[INST] <<SYS>><</SYS>> C [/INST]"),
        ("{{- if .System }}\n{a} {{ .System }}\n{{- end }}\nQ: {{ .Prompt -}}\n A:",
         "\n{a} S\nQ: AA:B\nQ: CA:"),
    ],
)  # fmt: skip
def test_a_template_for_one_exchange_writes_the_prompts_that_ollama_would(read, template, prompt):
    layout = read(f'FROM wren\nTEMPLATE """{template}"""').config.engine_config.generation.prompt_format
    turns = zip(("system", "user", "assistant", "user"), "SABC", strict=True)
    assert apply_prompt_format(layout, [{"role": role, "content": text} for role, text in turns]) == prompt


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("SYSTEM Hi", "needs a FROM"),
        ("FROM llama9", ":1: FROM: 'llama9' is no file here"),
        ('FROM wren\n\nSYSTEM """Hi', ":3: expected one of"),
        ("FROM wren\nSISTEM Hi", ":2: expected one of"),
        ("FROM wren\nPARAMETER temperature hot", ":2: PARAMETER temperature: must be a valid number"),
        ("FROM wren\nPARAMETER temprature 1", ":2: PARAMETER temprature: is not one"),
        ("FROM wren\nPARAMETER mirostat 2", ":2: PARAMETER mirostat: is not supported"),
        ("FROM wren\nMESSAGE user Hi", ":2: MESSAGE user: is not supported"),
        ("FROM wren\nADAPTER ./a.gguf", ":2: ADAPTER: must be a PEFT"),
        ("FROM wren\nTEMPLATE {{ printf .Prompt }}", ":2: TEMPLATE: is too intricate"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_line(read, text, words):
    with pytest.raises(SetupError, match=words):
        read(text)
