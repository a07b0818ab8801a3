"""What the chart renders. test_kubernetes.py gives it to a real API server."""

import subprocess

import pytest
import yaml

from aviary.config.application import MODEL_LISTS, read_arguments
from tests.deploy.chart import generated_files
from tests.support.helm import CHART, KNOBS, needs_helm, render
from tests.support.manifests import documents, find_all, print_manifest, ray_service

pytestmark = needs_helm

MODELS = [
    {
        "engine_config": {
            "model_id": name,
            "generation": {"stopping_sequences": ["y", "1e3", "\n---\n", "{{ é"]},
        },
        "scaling_config": scaling,
        "deployment_config": deployment,
    }
    for name, scaling, deployment in [
        ("owl", {}, {"autoscaling_config": {"min_replicas": 2}, "graceful_shutdown_timeout_s": 2_000_000}),
        ("鳥", {"num_gpus_per_worker": 0.5}, {"autoscaling_config": {"min_replicas": 0, "max_replicas": 3}}),
        ("wide", {"num_gpus_per_worker": 1, "num_workers": 4, "placement_strategy": "STRICT_SPREAD"}, {}),
        ("lark", {"resources_per_worker": {"a/b": 2}}, {"autoscaling_config": {"min_replicas": 3}}),
        ("wren", {}, {}),
    ]
]
BUCKET, REDIS = "--state=s3://a/b", "--redis=redis.store:6379"


def objects(text):
    """Return the objects by kind and name, less what only a release has."""
    found = {}
    for each in documents(text):
        if "serveConfigV2" in each.get("spec", ()):
            each["spec"]["serveConfigV2"] = yaml.safe_load(each["spec"]["serveConfigV2"])
        found[each["kind"], each["metadata"]["name"]] = each["metadata"]["labels"], each.get("spec")
    return found


def arguments(text):
    return yaml.safe_load(ray_service(text)["serveConfigV2"])["applications"][0]["args"]


def test_the_generated_files_are_current():
    assert {name: (CHART / name).read_text() for name in generated_files()} == generated_files(), (
        "run `make generated`"
    )


def test_helm_finds_nothing_amiss():
    subprocess.run(["helm", "lint", "--strict", CHART], check=True, timeout=120)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        [BUCKET, "--name=y", "--weights-claim=nest", "--client-namespace=a", "--client-namespace=b"],
        [BUCKET, REDIS, "--image=r/a:1", "--gpu-image=r/a:2"],
        [BUCKET, REDIS, "--tls-secret=certificate", "--gpu"],
    ],
)
def test_the_chart_gives_what_the_command_prints(flags):
    flags = [*flags, "--memory-gib=3", "--disk-gib=9"]
    values = print_manifest(*MODELS, flags=[*flags, "--helm-values"]).stdout
    assert objects(render(values, "another")) == objects(print_manifest(*MODELS, flags=flags).stdout)


def test_remote_models_need_no_group():
    remote = {"engine_config": {"model_id": "far", "remote": {"url": "https://llm.example/v1"}}}
    values = print_manifest(remote, flags=["--helm-values"]).stdout
    assert objects(render(values)) == objects(print_manifest(remote).stdout)


@pytest.mark.parametrize("mode", ["ray", "standalone"])
def test_the_state_outlasts_pods_and_the_release_by_default(mode):
    rendered = documents(render({"mode": mode}))
    (claim,) = [each for each in rendered if each["kind"] == "PersistentVolumeClaim"]
    assert claim["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}
    assert list(find_all(rendered, "claimName")) == [claim["metadata"]["name"]]
    assert list(find_all(rendered, "podAffinity")), "a second pod on another node could not mount it"
    assert "PodDisruptionBudget" not in {each["kind"] for each in rendered}
    assert "podAffinity" not in render({"mode": mode, "state": {"accessMode": "ReadWriteMany"}})


@pytest.mark.parametrize(("mode", "count"), [("ray", 3), ("standalone", 1)])
def test_the_knobs_reach_every_pod(mode, count):
    text = render(KNOBS | {"mode": mode, "namespaceOverride": "llm", "serviceMonitor": {"enabled": True}})
    rendered = documents(text)
    assert "release-name" not in text and "PersistentVolumeClaim\n" not in text
    assert {each["metadata"]["namespace"] for each in rendered} == {"llm"}
    templates = list(find_all(rendered, "template"))
    assert len(templates) == count
    for template in templates:
        pod = template["spec"]
        assert template["metadata"]["labels"]["team"] == "search"
        assert template["metadata"]["annotations"]["restarted"] == "1"
        assert all(pod[key] == KNOBS[key] for key in ("nodeSelector", "tolerations", "imagePullSecrets"))
        assert (pod["serviceAccountName"], pod["containers"][0]["image"]) == ("aviary", KNOBS["image"])
        assert KNOBS["env"][0] in pod["containers"][0]["env"]
        assert list(find_all(pod, "claimName")) == ["weights"]
    assert {"y", "certificate"} == set(find_all(templates, "secretName"))
    assert {use["name"] for use in find_all(rendered, "secretRef")} == {"cloud"}

    by_kind = {each["kind"]: each for each in rendered}
    (backend,), service = find_all(by_kind["Ingress"], "service"), by_kind["Service"]
    assert backend["name"] == service["metadata"]["name"]
    assert by_kind["ServiceMonitor"]["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert len(by_kind["NetworkPolicy"]["spec"]["ingress"][0]["from"]) == 3


def test_serve_takes_the_arguments():
    application = read_arguments(
        arguments(render(KNOBS | {"models": [MODELS[0], "whisper-tiny"]})), MODEL_LISTS
    )
    assert [config.model_id for config in application.models] == ["owl", "openai/whisper-tiny"]
    assert (application.service.routers, application.service.state) == (4, "s3://nest/state")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mode": "both"}, "mode"),
        ({"models": []}, "models"),
        ({"nodeSelectors": {}}, "nodeSelectors"),
        ({"state": {"bucket": "/state"}}, "bucket"),
        ({"nameOverride": "a" * 48}, "at most 47"),
        ({"ray": {"redis": "redis:6379"}}, "set state.bucket"),
        ({"secrets": {"tls": "certificate"}}, "Set ray.redis"),
        ({"ingress": {"enabled": True}}, "networkPolicy.clientNamespaces"),
    ],
)
def test_mistakes_are_named(values, message):
    assert message in render(values, status=1)
