"""What `aviary deploy kuberay` prints, as Ray's own autoscaler and Serve read it."""

import subprocess
from importlib.metadata import version

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from aviary.cluster.placement import Demand, find_shortfall
from aviary.config.loader import load_models
from aviary.engine.footprint import estimate_footprint
from tests.deploy.generate import MANIFESTS, manifest
from tests.support.manifests import documents, find_all, print_manifest, ray_service
from tests.support.paths import DATA, ROOT

GPU = {"num_gpus_per_worker": 1}


def model(name="owl", engine=None, deployment=None, **scaling):
    return {
        "engine_config": {"model_id": name} | (engine or {}),
        "scaling_config": scaling,
        "deployment_config": deployment or {},
    }


def replicas(least, most):
    return {"autoscaling_config": {"min_replicas": least, "max_replicas": most}}


def served(service):
    config = ServeDeploySchema.model_validate(yaml.safe_load(service["serveConfigV2"]))
    return load_models(config.applications[0].args["models"])


def nodes(service, count):
    """The resources of the head, and of each group's `min_workers` or `max_workers`."""
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": service["rayClusterConfig"]}
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    return [kinds.pop("headgroup")["resources"]] + [
        kind["resources"] for kind in kinds.values() for _ in range(kind[count])
    ]


def limits(service):
    groups = service["rayClusterConfig"]["workerGroupSpecs"]
    return [next(find_all(group, "limits")) for group in groups]


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_shipped_manifests_are_what_the_command_prints(name, smol):
    assert (ROOT / f"deploy/kuberay/{name}.yaml").read_text() == manifest(name), "run `make generated`"


@pytest.mark.parametrize(
    ("scaling", "pods", "cpus", "gpus"),
    [
        ({}, 2, 4, None),
        ({"num_cpus_per_worker": 0.5}, 2, 1, None),
        ({"num_workers": 2, "num_cpus_per_worker": 3}, 2, 6, None),
        (GPU, 2, 4, 1),
        ({"num_gpus_per_worker": 0.25}, 1, 16, 1),
        ({"num_gpus_per_worker": 0.6}, 2, 4, 1),
        (GPU | {"num_workers": 8, "pipeline_stages": 2}, 4, 16, 4),
        (GPU | {"num_workers": 8, "pipeline_stages": 2, "placement_strategy": "STRICT_PACK"}, 2, 32, 8),
        (GPU | {"num_workers": 12}, 4, 24, 6),
        (GPU | {"num_workers": 3, "placement_strategy": "STRICT_SPREAD"}, 6, 4, 1),
        (GPU | {"resources_per_worker": {"accelerator_type_a10": 0.01}}, 2, 4, 1),
    ],
)
def test_the_pods_hold_the_replicas_and_a_rollover(scaling, pods, cpus, gpus):
    file = model(deployment=replicas(2, 3), **scaling)
    service = ray_service(print_manifest(file, flags=["--memory-gib", "2"]).stdout)
    (config,), (size,) = served(service), limits(service)
    least, most = nodes(service, "min_workers"), nodes(service, "max_workers")
    assert (len(least) - 1, size["cpu"], size.get("nvidia.com/gpu")) == (pods, cpus, gpus)
    assert find_shortfall([Demand(config, None, 2)], least) is None
    assert find_shortfall([Demand(config, None, 2)], least[:-1]), "a pod is spare"
    assert find_shortfall([Demand(config, None, 6)], most) is None


def test_each_model_has_pods_of_its_own(smol):
    actor = {"num_cpus": 1, "memory": 2**30, "accelerator_type": "L4", "resources": {"licence": 2}}
    cached = {"hf_model_id": str(smol), "scheduler": {"policy": {"max_batch_total_tokens": 400_000}}}
    result = print_manifest(
        model("a/owl", cached, num_gpus_per_worker=0),
        model("b/owl", deployment=replicas(0, 1) | {"ray_actor_options": actor}),
        flags=["--gpu", "--image", "r/a:1", "--gpu-image", "r/a:2"],
    )
    service = ray_service(result.stdout)
    warm, cold = served(service)
    assert list(find_all(service, "image")) == ["r/a:1", "r/a:1", "r/a:2"]
    assert [each.scaling_config.num_gpus_per_worker for each in (warm, cold)] == [0, 1]
    demands = [Demand(warm, estimate_footprint(warm), 1), Demand(cold, None, 1)]
    assert demands[0].footprint.worker_bytes[0] > 9e9
    assert len(least := nodes(service, "min_workers")) == 2
    assert find_shortfall(demands[:1], least) is None
    assert find_shortfall([Demand(warm, None, 2)], least), "a second replica must bring a second pod"
    assert find_shortfall(demands, nodes(service, "max_workers")) is None
    assert f"{smol} must be at that path in every pod" in result.stderr
    assert "accelerator_type:L4, licence" in result.stderr


@pytest.mark.parametrize("folder", ["aviary-0.2-models", "rayllm-0.5-models"])
def test_older_files_keep_their_meaning(folder):
    if not (paths := sorted((DATA / folder).glob("meta-llama*.yaml"))):
        pytest.skip(f"needs {folder} in TEST_DATA")
    service = ray_service(print_manifest(*paths).stdout)
    for original, config in zip(load_models(paths), served(service), strict=True):
        placing = {"scaling_config": True, "deployment_config": {"ray_actor_options": {"resources"}}}
        assert config.model_dump(exclude=placing) == original.model_dump(exclude=placing)
        own, printed = (each.deployment_config.ray_actor_options.resources for each in (original, config))
        assert own.items() < printed.items() and len(printed) == len(own) + 1  # That one ties it to its pods.
        assert find_shortfall([Demand(config, None, 1)], nodes(service, "max_workers")) is None


def test_an_edit_that_needs_no_other_pods_changes_only_the_serve_config():
    edited = model(engine={"model_init_kwargs": {"revision": "v2"}}, deployment=replicas(1, 32), **GPU)
    before, after = (ray_service(print_manifest(file).stdout) for file in (model(**GPU), edited))
    assert before["rayClusterConfig"] == after["rayClusterConfig"]
    assert served(after)[0].engine_config.model_init_kwargs.revision == "v2"


def test_a_replica_runs_only_in_its_own_models_pods_and_one_in_each():
    service = ray_service(print_manifest(model("owl", **GPU), model("wren", **GPU)).stdout)
    head, *pods = nodes(service, "min_workers")
    for config, own in zip(served(service), pods, strict=True):
        [(resource, amount)] = config.deployment_config.ray_actor_options.resources.items()
        assert (
            [node.get(resource) for node in (head, *pods) if resource in node] == [own[resource]] == [amount]
        )


def test_a_replica_that_spans_pods_runs_on_the_head_unless_it_asks_for_room():
    wide, hungry = GPU | {"num_workers": 2, "pipeline_stages": 2}, {"ray_actor_options": {"num_cpus": 1}}
    service = ray_service(
        print_manifest(model("owl", **wide), model("wren", deployment=hungry, **wide)).stdout
    )
    homes = [
        [
            config.deployment_config.ray_actor_options.resources.keys() <= node.keys()
            for config in served(service)
        ]
        for node in nodes(service, "min_workers")
    ]
    assert homes == [[True, False], [False, False], [False, False], [False, True], [False, True]]


def test_the_head_grows_in_steps():
    services = [
        ray_service(print_manifest(*(model(f"m{n}", **GPU) for n in range(count))).stdout)
        for count in (1, 4, 5)
    ]
    assert [next(find_all(each, "limits"))["memory"] for each in services] == ["6Gi", "6Gi", "8Gi"]


def test_streams_have_their_models_time_to_drain():
    files = [model(f"m{s}", deployment={"graceful_shutdown_timeout_s": s}, **GPU) for s in (10, 900)]
    service = ray_service(print_manifest(*files).stdout)
    assert service["rayClusterDeletionDelaySeconds"] == 900
    for group, seconds in zip(service["rayClusterConfig"]["workerGroupSpecs"], (10, 900), strict=True):
        assert {"name": "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "value": str(seconds)} in next(
            find_all(group, "env")
        )
        assert group["template"]["spec"]["terminationGracePeriodSeconds"] > seconds


def test_a_files_text_reaches_the_service_unchanged():
    stops = ["y", "1e3", "0o17", "\n\nUser: ", " a\n---\nb ", "é\u2028\x1b", "$(ls) '\""]
    engine = {"generation": {"stopping_sequences": stops}, "model_init_kwargs": {"revision": "12e456"}}
    text = print_manifest(model("鳥", engine, **GPU)).stdout
    (config,) = served(ray_service(text))
    assert (config.model_id, list(config.engine_config.generation.stopping_sequences)) == ("鳥", stops)
    assert "revision: '12e456'" in text, "Go's parser would read a number"


@pytest.mark.parametrize(
    ("file", "flags", "message"),
    [
        (model(**GPU), ["--name", "My_Service"], "--name must"),
        (model(**GPU), ["--name", "a" * 48], "at most 47"),
        (model(**GPU), ["--image", "two words"], "--image must"),
        (model(**GPU), ["--weights-claim", "/weights"], "--weights-claim must"),
        (model(**GPU), ["--state", "here"], "--state must"),
        (model(**GPU), ["--redis", "redis:6379"], "--state must be an s3"),
        (model(**GPU), ["--redis", "redis://:hf_x1@redis:6379"], "REDIS_PASSWORD"),
        (model(**GPU), ["--tls-secret", "certificate"], "Add --redis"),
        (model(**GPU), ["--client-namespace", "*"], "--client-namespace must"),
        (model(resources_per_worker={"it's": 1}, **GPU), [], "rename the resource"),
        (model(engine={"runtime_env": {"env_vars": {"HF_TOKEN": "hf_x1"}}}, **GPU), [], "aviary-credentials"),
        (model(engine={"hf_model_id": "/weights/absent"}), [], "pass --memory-gib"),
    ],
)
def test_mistakes_are_named_and_nothing_is_printed(file, flags, message):
    result = print_manifest(file, flags=flags, status=1)
    assert message in result.stderr
    assert result.stdout == "" and "hf_x1" not in result.stderr


def test_rays_launcher_accepts_the_aws_file():
    config = prepare_config(yaml.safe_load((ROOT / "deploy/aws/cluster.yaml").read_text()))
    validate_config(config)
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    assert "--gpus all" in config["docker"]["worker_run_options"]


@pytest.mark.parametrize(
    ("flags", "disk"), [([], "5Gi"), (["--disk-gib", "50"], "54Gi"), (["--weights-claim", "nest"], "4Gi")]
)
def test_pods_ask_for_the_disk_that_their_weights_take_and_the_head_has_an_address(smol, flags, disk):
    cluster = ray_service(print_manifest(model(engine={"hf_model_id": str(smol)}), flags=flags).stdout)[
        "rayClusterConfig"
    ]
    assert list(find_all(cluster["workerGroupSpecs"], "ephemeral-storage")) == [disk]
    assert cluster["headGroupSpec"]["headService"]["spec"]["type"] == "ClusterIP"


def test_the_job_names_the_installed_ray():
    assert set(find_all(documents((ROOT / "deploy/kuberay/batch.yaml").read_text()), "rayVersion")) == {
        version("ray")
    }


@pytest.mark.parametrize(("status", "is_retried"), [(0, False), (3, False), (1, True), (130, True)])
def test_the_job_is_not_retried_for_refused_rows(status, is_retried):
    (entrypoint,) = find_all(documents((ROOT / "deploy/kuberay/batch.yaml").read_text()), "entrypoint")
    script = f"aviary() {{ return {status}; }}; {entrypoint}"
    assert bool(subprocess.run(["sh", "-c", script]).returncode) == is_retried


def of_kind(kind, *files, flags=()):
    printed = documents(print_manifest(*files, flags=["--disk-gib=9", *flags]).stdout)
    return [each for each in printed if each["kind"] == kind]


def test_the_state_is_on_a_claim_unless_it_is_in_a_bucket():
    (claim,), (service,) = (of_kind(kind, model(**GPU)) for kind in ("PersistentVolumeClaim", "RayService"))
    head = service["spec"]["rayClusterConfig"]["headGroupSpec"]
    assert list(find_all(head, "claimName")) == [claim["metadata"]["name"]]
    assert {"name": "AVIARY_STATE", "value": "/state"} in next(find_all(head, "env"))
    assert {"name": "state", "mountPath": "/state"} in next(find_all(head, "volumeMounts"))
    assert not of_kind("PersistentVolumeClaim", model(**GPU), flags=["--state=s3://a/b"])


def test_a_disruption_budget_guards_only_pods_that_have_a_spare():
    files = [model("lone", **GPU), model("pair", deployment=replicas(2, 2), **GPU)]
    files.append(model("shared", deployment=replicas(2, 2), num_gpus_per_worker=0.5))
    files.append(model("wide", num_workers=2, pipeline_stages=2, **GPU))
    budgets = of_kind("PodDisruptionBudget", *files, flags=["--state=s3://a/b", "--redis=redis:6379"])
    assert [group.partition("-")[0] for group in find_all(budgets, "ray.io/group")] == ["routers", "pair"]
    assert set(find_all(budgets, "minAvailable")) == {1}


def test_the_api_is_open_only_to_named_namespaces_and_with_tls_only_on_its_port():
    flags = ["--state=s3://a/b", "--redis=redis:6379", "--tls-secret=certificate", "--client-namespace=web"]
    (policy,), (service,) = (
        of_kind(kind, model(**GPU), flags=flags) for kind in ("NetworkPolicy", "Service")
    )
    assert all(rule["from"] for rule in policy["spec"]["ingress"])
    assert policy["spec"]["ingress"][0] == {
        "from": [
            {"podSelector": {}},
            {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "web"}}},
        ],
        "ports": [{"port": next(find_all(service, "targetPort"))}],
    }


def test_with_redis_each_router_has_a_pod_of_its_own():
    service = ray_service(print_manifest(model(**GPU), flags=["--state=s3://a/b", "--redis=r:6379"]).stdout)
    arguments = yaml.safe_load(service["serveConfigV2"])["applications"][0]["args"]
    places = [node.get(arguments["router_nodes"], 0) for node in nodes(service, "min_workers")]
    assert (arguments["routers"], places) == (2, [0, 1, 1, 0])
