"""Adapters on demand, from a folder and from a real S3 server, against PEFT."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from aviary.config.loader import load_models
from aviary.errors import SetupError
from aviary.weights.lora_source import prune_copies
from tests.service.conftest import KEY, new_key, ok
from tests.support import s3
from tests.support.adapters import assert_answers_as_peft, make_adapter, upload_adapter
from tests.support.engines import model_file
from tests.support.fake_deployer import ADMIN_KEY
from tests.support.service import Service, eventually, with_faults
from tests.support.wire import user

EXACT = {"dtype": "float32"}
KINDS = {
    "wren": {},
    "lark": {"r": 16, "target_modules": ["v_proj", "up_proj"], "use_rslora": True},
    "rook": {"r": 8, "target_modules": ["q_proj", "v_proj"]},
    "tern": {"r": 2, "rank_pattern": {"down_proj": 9}},
    "wide": {"r": 17},
    "dora": {"use_dora": True, "modules_to_save": ["lm_head"]},
}
GOOD = list(KINDS)[:4]


@pytest.fixture(scope="module")
def source(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("adapters") / "source"
    for seed, (name, settings) in enumerate(KINDS.items()):
        make_adapter(folder / name, tiny, seed=seed, **settings)
    shutil.copytree(folder / "wren", folder.parent / "outside")
    return folder


@pytest.fixture(scope="module")
def bucket(source):
    port, client = s3.shared_s3()
    for name in GOOD:
        upload_adapter(client, "private", f"tuned/{name}", source / name)
    upload_adapter(client, "private", "outside", source / "wren")
    return s3.CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny, source, bucket):
    two = {"lora_source": str(source), "max_loras": 2}
    listed = [{"model_id": "listed", "hf_model_id": str(source / "dora")}]
    models = [
        model_file(tiny, "owl", init=EXACT, lora_adapters=listed, **two),
        model_file(tiny, "quick", lora_source=str(source), max_loras=1, runtime_env=with_faults(0.005)),
        model_file(tiny, "far", init=EXACT, lora_source="s3://private/tuned/", max_loras=2),
        model_file(tiny, "sharded", init=EXACT, scaling={"num_workers": 2}, **two),
    ]
    folder = tmp_path_factory.mktemp("service")
    env = bucket | {
        "AVIARY_API_KEY": KEY,
        "AVIARY_ADMIN_KEY": ADMIN_KEY,
        "AVIARY_CACHE": str(folder / "cache"),
    }
    with Service(folder, env) as service:
        yield service.start(*models, flags=["--embedded"])


def pids(service, model):
    return [worker["pid"] for each in service.model(model)["replicas"] for worker in each["workers"]]


@pytest.mark.parametrize("base", ["owl", "far", "sharded"])
def test_more_adapters_than_slots_each_answer_as_peft_does(service, tiny, source, base):
    def check(name):
        assert_answers_as_peft(service.api(f"{base}:{name}", KEY), tiny, source / name)

    workers = pids(service, base)
    for name in GOOD:
        check(name)
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(check, GOOD * 6))
    assert_answers_as_peft(service.api(base, KEY), tiny, None)
    assert pids(service, base) == workers


def test_a_listed_adapter_with_dora_and_a_head_works_beside_them(service, tiny, source):
    assert_answers_as_peft(service.api("listed", KEY), tiny, source / "dora")


def test_on_the_cpu_kernels_a_slot_keeps_nothing_of_its_last_adapter(service, tiny, source):
    def answer(name):
        api = service.api(f"quick:{name}", KEY)
        assert_answers_as_peft(api, tiny, source / name, tolerance=0.1)
        return api.complete("Owls", max_tokens=8, seed=1, logprobs=1, cache_salt=os.urandom(8).hex())[
            "choices"
        ]

    assert [answer(name) for name in GOOD] == [answer(name) for name in reversed(GOOD)][::-1]


def test_a_busy_adapter_gives_up_the_only_slot_in_the_end(service):
    hot, is_over = service.api("quick:wren", KEY), False

    def keep_busy(length):
        while not is_over:
            hot.complete("Owls", max_tokens=length, ignore_eos=True)

    with ThreadPoolExecutor(3) as threads:
        callers = [threads.submit(keep_busy, length) for length in (31, 47, 59)]
        try:
            eventually(lambda: service.model("quick")["load"]["running"] > 1)
            service.api("quick:lark", KEY).complete("Owls", max_tokens=2)
        finally:
            is_over = True
    assert [caller.result() for caller in callers] == [None] * 3


def test_a_worker_that_dies_resumes_the_answer_with_its_adapter(service):
    api, body = (
        service.api("quick:rook", KEY),
        {"prompt": "Owls", "max_tokens": 150, "ignore_eos": True, "seed": 1},
    )
    expected, pieces = api.post("/v1/completions", **body)["choices"][0]["text"], []
    for line in api.lines("/v1/completions", **body):
        if line.startswith("data: {"):
            pieces.append(json.loads(line[6:])["choices"][0]["text"])
            if len(pieces) == 1:
                os.kill(pids(service, "quick")[0], 9)
    assert "".join(pieces) == expected


def test_a_replaced_adapter_shares_no_cached_prompt_with_its_last_version(service, tiny, source):
    for name in ("wren", "lark"):
        shutil.copytree(source / name, source / "changing", dirs_exist_ok=True)
        assert_answers_as_peft(service.api("owl:changing", KEY), tiny, source / name)


def test_an_adapters_own_chat_template_is_used(service, source):
    shutil.copytree(source / "wren", source / "chatty")
    (source / "chatty/chat_template.jinja").write_text(
        "{% for each in messages %}{{ each.content }}{% endfor %}!"
    )
    api = service.api("owl:chatty", KEY)
    tokens = api.post("/tokenize", messages=user("Owls"))["tokens"]
    assert api.post("/detokenize", tokens=tokens)["prompt"] == "Owls!"
    assert api.chat("Owls", max_tokens=1)["usage"]["prompt_tokens"] == len(tokens)


def change_tensors(change):
    def damage(folder):
        tensors = load_file(path := folder / "adapter_model.safetensors")
        first = min(tensors)
        save_file(
            change(first, tensors.pop(first).clone()) | {k: v.clone() for k, v in tensors.items()}, path
        )

    return damage


DAMAGES = {
    "cut": (lambda folder: os.truncate(folder / "adapter_model.safetensors", 999), "cut short"),
    "bare": (lambda folder: (folder / "adapter_config.json").unlink(), "adapter_config.json is missing"),
    "garbled": (lambda folder: (folder / "adapter_config.json").write_text("{"), "not valid JSON"),
    "list": (lambda folder: (folder / "adapter_config.json").write_text("[]"), "damaged"),
    "shape": (change_tensors(lambda name, tensor: {name: tensor[:, 1:].contiguous()}), "has the shape"),
    "foreign": (
        change_tensors(lambda name, tensor: {name: tensor, "a.lora_A.weight": tensor * 2}),
        "is not the LoRA",
    ),
    "nan": (change_tensors(lambda name, tensor: {name: tensor / 0}), "not finite"),
    "wide": (None, "max_lora_rank is 16"),
    "dora": (None, "lora_adapters"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_bad_adapter_fails_only_its_own_requests(service, tiny, source, name):
    (damage, words), workers = DAMAGES[name], pids(service, "owl")
    if damage:
        damage(shutil.copytree(source / "wren", source / name))
    message = service.api(f"owl:{name}", KEY).complete("Owls", 400)["error"]["message"]
    assert words in message and f"owl:{name}" in message and str(source.parent) not in message
    assert_answers_as_peft(service.api("owl:wren", KEY), tiny, source / "wren")
    assert pids(service, "owl") == workers


@pytest.mark.parametrize("base", ["owl", "far"])
def test_a_name_reaches_nothing_outside_the_source_and_leaves_nothing_behind(service, source, base):
    copies = set((service.folder / "cache").glob("s3-v1/*"))
    outside = [
        "../outside",
        "..",
        ".",
        "wren/../../outside",
        "wren/",
        str(source.parent / "outside"),
        "..\\outside",
    ]
    for name in (*outside, "", "heron", "wre", "wren\0", "wren@1", "a" * 300):
        assert service.api(f"{base}:{name}", KEY).complete("Owls", 404)["error"]["code"] == "model_not_found"
    api = service.api(key=KEY)
    assert api.get(f"/v1/models/{base}:wren")["parent"] == base and api.get(f"/v1/models/{base}:heron", 404)
    assert f"{base}:" not in service.api(key=ADMIN_KEY).http.get("/metrics").text
    assert len(set((service.folder / "cache").glob("s3-v1/*")) - copies) <= 1  # wren's.


def test_a_key_uses_only_the_adapters_that_it_names_and_each_is_counted(service):
    allowed = {"owl": [200, 404, 404], "owl:wren": [404, 200, 404], "owl:*": [404, 200, 200]}
    for number, (name, statuses) in enumerate(allowed.items()):
        key = new_key(service, f"key{number}", models=[name])
        answers = [
            service.api(each, key).send("/v1/completions", prompt="a")
            for each in ("owl", "owl:wren", "owl:rook")
        ]
        assert [answer.status_code for answer in answers] == statuses
    rows = ok(service.admin().get("/usage", params={"model": "owl:rook"}))["data"]
    assert "key2" in {row["key"] for row in rows}


@pytest.mark.parametrize(
    ("team", "of_team", "of_key"), [("a", "owl:*", "owl:wren"), ("b", "owl:wren", "owl:*")]
)
def test_a_key_uses_the_adapters_that_both_it_and_its_team_allow(service, team, of_team, of_key):
    ok(service.admin().post("/teams", json={"name": team, "models": [of_team]}))
    key = new_key(service, f"in-{team}", team=team, models=[of_key])
    names = "owl", "owl:wren", "owl:rook"
    statuses = [service.api(name, key).send("/v1/completions", prompt="a").status_code for name in names]
    assert statuses == [404, 200, 404]


def test_the_copies_that_were_used_longest_ago_are_deleted(tmp_path):
    for number, name in enumerate(("oldest", "older", "model", "in use")):
        (tmp_path / name / "1").mkdir(parents=True)
        (tmp_path / name / "1/adapter_model.safetensors").write_bytes(bytes(10))
        if name != "model":
            (mark := tmp_path / name / ".on-demand").touch()
            os.utime(mark, None if name == "in use" else (number, number))
    prune_copies(tmp_path, 25)
    assert {each.name for each in tmp_path.iterdir()} == {"older", "model", "in use"}
    prune_copies(tmp_path, 0)
    assert {each.name for each in tmp_path.iterdir()} == {"model", "in use"}


def test_ray_serve_llms_settings_are_read_and_mistakes_are_named():
    lora = {
        "dynamic_lora_loading_path": "s3://b/p",
        "max_num_adapters_per_replica": 4,
        "download_timeout_s": 9,
    }
    given = {
        "model_loading_config": {"model_id": "a/b"},
        "lora_config": lora,
        "engine_kwargs": {"max_lora_rank": 32},
    }
    engine = load_models([given])[0].engine_config
    assert (engine.lora_source, engine.max_loras, engine.max_lora_rank) == ("s3://b/p", 4, 32)
    for change, words in [({"lora_source": "gs://b"}, "s3://BUCKET"), ({"max_loras": 3}, "lora_source")]:
        with pytest.raises(SetupError, match=words):
            load_models([model_file("a/b", "owl", **change)])


@pytest.mark.slow
def test_on_ray_an_adapters_requests_go_to_the_replica_that_has_it(tmp_path, tiny, source):
    two = {"autoscaling_config": {"min_replicas": 2}}
    with Service(tmp_path).start(
        model_file(tiny, "owl", init=EXACT, deployment=two, lora_source=str(source))
    ) as ray:
        for name in GOOD:
            assert_answers_as_peft(api := ray.api(f"owl:{name}"), tiny, source / name)
            # A prompt this short has no replica of its own.
            usages = [api.complete(list(range(70, 90)), max_tokens=1)["usage"] for _ in range(5)]
            assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [
                0,
                16,
                16,
                16,
                16,
            ]
        assert "max_lora_rank" in ray.api("owl:wide").complete("Owls", 400)["error"]["message"]
        assert ray.api("owl:heron").complete("Owls", 404)
        assert ray.api("owl").post("/api/generate", keep_alive="1m")["done_reason"] == "load"
