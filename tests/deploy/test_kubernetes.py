"""Gives every manifest to a real kube-apiserver, with strict validation. No operator or kubelet runs."""

import gzip
import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.helm import CHART, KNOBS, needs_helm, render
from tests.support.manifests import documents, find_all, print_manifest, ray_service
from tests.support.markdown import steps
from tests.support.paths import DATA, ROOT
from tests.support.service import eventually, free_port

CRDS = sorted((DATA / "kuberay").glob("*.crd.yaml.gz"))
SHIPPED = sorted((ROOT / "deploy/kuberay").glob("*.yaml"))
TOOLS = ("etcd", "kube-apiserver", "kubectl", "openssl")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CRDS, reason="needs KubeRay's CRDs in TEST_DATA"),
    pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {', '.join(TOOLS)}"),
]


class Kubernetes:
    def __init__(self, folder):
        self._env = os.environ | {"HOME": str(folder), "KUBECONFIG": str(folder / "config"), "no_proxy": "*"}

    def attempt(self, command, text=None):
        shell = ["bash", "-euo", "pipefail", "-c", command]
        return subprocess.run(
            shell, input=text, cwd=ROOT, env=self._env, capture_output=True, text=True, timeout=120
        )

    def run(self, command, text=None):
        result = self.attempt(command, text)
        assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
        return result.stdout

    def accept(self, text):
        """The CRDs hold only a pod's shape, so each pod is also tried as a Pod."""
        check = "kubectl apply --validate=strict --dry-run=server --filename -"
        assert self.run(check, text).count("server dry run") == len(documents(text))
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]}
            | {"metadata": template.get("metadata", {}) | {"name": f"pod-{index}"}}
            for index, template in enumerate(find_all(documents(text), "template"))
        ]
        assert self.run(check, "\n---\n".join(map(json.dumps, pods))).count("server dry run") == len(pods) > 0


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    kubernetes = Kubernetes(folder)
    kubernetes.run(f"""
        openssl genrsa -out {folder}/key 2048
        kubectl config set-cluster test --server https://127.0.0.1:{port}
        kubectl config set clusters.test.certificate-authority {folder}/apiserver.crt
        kubectl config set-credentials admin --token {token}
        kubectl config set-context test --cluster test --user admin
        kubectl config use-context test
    """)
    etcd = f"""etcd --data-dir data --listen-client-urls {store} --advertise-client-urls {store}
        --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"""
    server = f"""kube-apiserver --etcd-servers {store} --bind-address 127.0.0.1 --secure-port {port}
        --advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24
        --cert-dir {folder} --token-auth-file tokens --disable-admission-plugins ServiceAccount
        --service-account-issuer test --service-account-key-file key --service-account-signing-key-file key"""
    with ExitStack() as cleanup, (folder / "log").open("w") as log:
        for command in (etcd, server):
            process = cleanup.enter_context(subprocess.Popen(command.split(), cwd=folder, stderr=log))
            cleanup.callback(process.kill)
        eventually(lambda: kubernetes.attempt("sleep 1; kubectl get namespace default").returncode == 0, 120)
        for path in CRDS:
            kubernetes.run("kubectl create --filename -", gzip.decompress(path.read_bytes()).decode())
        # `kubectl wait` may fail on a CRD that has no status yet, and discovery lags behind that status.
        list_each_kind = "kubectl get $(kubectl get crd --output name | cut -d/ -f2 | paste -sd,)"
        eventually(lambda: kubernetes.attempt(list_each_kind).returncode == 0, 120)
        kubernetes.run("kubectl label namespace default pod-security.kubernetes.io/enforce=restricted")
        yield kubernetes


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_a_shipped_manifest_is_accepted(kubernetes, path):
    kubernetes.accept(path.read_text())


def test_a_printed_manifest_is_accepted(kubernetes):
    stops = ["y", "\n---\n", "é\x1b"]
    files = [
        {
            "engine_config": {"model_id": name, "generation": {"stopping_sequences": stops}},
            "scaling_config": scaling,
            "deployment_config": {"autoscaling_config": {"min_replicas": 0, "max_replicas": 3}},
        }
        for name, scaling in {
            "鳥": {"num_gpus_per_worker": 0.5},
            "Org/" + "A_Long.Name-" * 9: {"num_workers": 4, "placement_strategy": "STRICT_SPREAD"},
            "1e3": {"num_gpus_per_worker": 0, "num_cpus_per_worker": 0.5, "resources_per_worker": {"a/b": 2}},
        }.items()
    ]
    flags = ["--gpu", "--memory-gib=3", "--weights-claim=weights", "--state=s3://a/b"]
    kubernetes.accept(print_manifest(*files, flags=[*flags, "--name", "a" * 47]).stdout)
    text = print_manifest(*files, flags=[*flags, "--name", "y"]).stdout
    kubernetes.run("kubectl apply --validate=strict --filename -", text)
    stored = json.loads(kubernetes.run("kubectl get rayservice y --output json"))["spec"]
    assert stored["serveConfigV2"] == ray_service(text)["serveConfigV2"]


def test_the_catalog_is_accepted(kubernetes):
    for path in sorted((ROOT / "models").rglob("*.yaml")):
        text = print_manifest(path, flags=["--memory-gib=3"]).stdout
        kubernetes.run("kubectl apply --validate=strict --dry-run=server --filename -", text)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("minReplicas:", "minReplica:", "unknown field"),
        ("name: shm\n              mountPath", "name: absent\n              mountPath", "Not found"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    ],
)
def test_the_server_refuses_mistakes(kubernetes, right, wrong, message):
    with pytest.raises(AssertionError, match=message):
        kubernetes.accept((ROOT / "deploy/kuberay/cpu.yaml").read_text().replace(right, wrong))


def test_the_manuals_commands_make_all_that_the_manifests_name(kubernetes):
    page = steps(ROOT / "docs/guides/kubernetes.md")
    commands = [each for each in page if each.startswith(("kubectl create", "export AVIARY_API_KEY"))]
    kubernetes.run("\n".join(["HF_TOKEN=hf_a GRAFANA_PASSWORD=b", *commands]))
    kubernetes.run("kubectl apply --filename deploy/kuberay/monitoring.yaml")
    made = json.loads(kubernetes.run("kubectl get secret,configmap --output json"))["items"]
    keys = {(each["kind"], each["metadata"]["name"]): set(each["data"]) for each in made}
    manifests = [documents(path.read_text()) for path in SHIPPED]
    kinds = {"secret": "Secret", "secretRef": "Secret", "secretKeyRef": "Secret", "configMap": "ConfigMap"}
    for field, kind in kinds.items():
        for use in find_all(manifests, field):
            assert set(find_all(use, "key")) <= keys[kind, use.get("name") or use["secretName"]]
    assert set(find_all(manifests, "subPath")) <= keys["ConfigMap", "aviary-monitoring"]
    assert "keys.yaml" in keys["Secret", "aviary-api-keys"]
    assert all(
        keys["Secret", use["secretName"]] == {"auth_token"} for use in find_all(manifests, "authOptions")
    )


@needs_helm
@pytest.mark.parametrize("mode", ["ray", "standalone"])
@pytest.mark.parametrize("values", [{}, KNOBS], ids=["defaults", "knobs"])
def test_the_chart_is_accepted(kubernetes, mode, values):
    kubernetes.accept(render(values | {"mode": mode}, "chart"))


@needs_helm
def test_helm_installs_and_upgrades_the_chart_and_leaves_the_state(kubernetes):
    kubernetes.run(f"""
        helm install nest {CHART}
        helm upgrade nest {CHART} --set 'models={{whisper-tiny}}'
        kubectl get rayservice nest --output yaml | grep whisper-tiny
        helm uninstall nest
    """)
    claim = json.loads(kubernetes.run("kubectl get persistentvolumeclaim nest-state --output json"))
    assert "deletionTimestamp" not in claim["metadata"]
