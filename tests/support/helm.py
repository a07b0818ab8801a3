"""Renders the chart with a real helm."""

import json
import shutil
import subprocess

import pytest

from tests.support.paths import ROOT

CHART = ROOT / "deploy/helm/aviary"

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")

# Most of the chart's knobs, for either mode.
KNOBS = {
    "image": "registry.example/aviary:1",
    "imagePullSecrets": [{"name": "pull"}],
    "state": {"bucket": "s3://nest/state"},
    "weightsClaim": "weights",
    "secrets": {"apiKeys": "y", "rayToken": "token", "credentials": "cloud", "tls": "certificate"},
    "serviceAccount": {"create": True, "annotations": {"role": "reader"}},
    "nodeSelector": {"pool": "models"},
    "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    "podLabels": {"team": "search"},
    "podAnnotations": {"restarted": "1"},
    "env": [{"name": "AWS_REGION", "value": "north"}],
    "networkPolicy": {"clientNamespaces": ["ingress"], "clients": [{"ipBlock": {"cidr": "10.1.0.0/16"}}]},
    "ingress": {"enabled": True, "className": "nginx", "host": "llm.example", "tlsSecret": "public"},
    "ray": {"redis": "redis:6379", "args": {"routers": 4}},
}


def render(values=(), name="aviary", status=0):
    """Return the chart's output, or its error. The values are YAML text or a mapping."""
    text = values if isinstance(values, str) else json.dumps(dict(values))
    command = ["helm", "template", name, CHART, "--namespace=default", "--values=-"]
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout
