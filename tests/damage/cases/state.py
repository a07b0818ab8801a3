"""The keys, aliases, list of models, usage and audit log of a service."""

import shutil
from functools import cache, partial

import pytest

from aviary.errors import SetupError
from aviary.service.models.kept import find_kept_models
from aviary.storage.store import FolderStore, StorageError
from tests.damage.damages import missing, snapshot
from tests.support.engines import model_file
from tests.support.fake_deployer import FakeService

OWL = model_file("acme/owl", "owl")
KEYS = {"spent": {"tokens_per_month": 5}, "thrifty": {"tokens_per_month": 500}, "gone": {}}


@cache
def _used_state(base):
    """Return the state of a service on which each key, named as its secret, has made one request."""
    (folder := base / "used-state").mkdir()
    with FakeService(folder) as service:
        service.apply(OWL)
        service.command("alias", "chat", "owl")
        for name, limits in KEYS.items():
            service.admin().post("/keys", json={"name": name, "key": name} | limits).raise_for_status()
            service.api("owl", name).complete("owl")
        service.command("keys", "revoke", "gone")
    return service.state


def _damaged(request, damage, pattern):
    """Return a service that has yet to start on a damaged copy of that state, and the damaged file."""
    service = FakeService(request.getfixturevalue("tmp_path"))
    shutil.copytree(_used_state(request.getfixturevalue("tmp_path_factory").getbasetemp()), service.state)
    damage(path := min(service.state.glob(pattern)))
    return service, path


def _check_limits_hold(service):
    statuses = [
        service.api("owl", key).send("/v1/completions", prompt="a").status_code for key in (None, *KEYS)
    ]
    assert statuses == [401, 429, 200, 401]


def keys(damage, request):
    service, path = _damaged(request, damage, "service-v2/keys.json")
    before = snapshot(path)
    with pytest.raises(SetupError, match=r"service-v2/keys\.json"):
        service.start()
    assert snapshot(path) == before


def one_file(pattern, damage, request):
    """The service starts, names the file, leaves it alone, and keeps every limit."""
    service, path = _damaged(request, damage, pattern)
    before = snapshot(path)
    with service:
        service.apply(OWL, status=int("models" in pattern))  # It serves, and says if that is not saved.
        _check_limits_hold(service)
        service.command("alias", "other", "owl", status=int("aliases" in pattern))
        is_redundant = damage is missing and pattern.endswith("/????-??.*")
        assert is_redundant or path.name in "".join(service.status()["problems"])
    assert snapshot(path) == before
    if "models" in pattern:
        with pytest.raises(StorageError, match=path.name):
            find_kept_models(FolderStore(service.state), "fake")


def all_usage(damage, request):
    """With no record left of what was spent, keys that have a budget are refused."""
    service, _ = _damaged(request, damage, "usage-v2/????-??-??.*")
    next(service.state.glob("usage-v2/????-??.*")).write_bytes(b"")
    with service:
        service.apply(OWL)
        for key in ("spent", "thrifty"):
            service.api("owl", key).complete("owl", 503)


def marker(damage, request):
    service, _ = _damaged(request, damage, "written-v1/keys.json")
    with service:
        service.apply(OWL)
        _check_limits_hold(service)


def audit(damage, request):
    service, path = _damaged(request, damage, "audit-v1/*")
    with service:
        newest, *older = service.report("audit")["audit"]
    assert [entry["action"] for entry in older[-3:]] == ["key.add", "alias.set", "model.apply"]
    assert damage is missing or (newest["action"], newest["subject"]) == ("damaged", f"audit-v1/{path.name}")


CASES = {
    "service-v2 keys": keys,
    "service-v2 aliases": partial(one_file, "service-v2/aliases.json"),
    "service-v2 models": partial(one_file, "service-v2/models.*.json"),
    "usage-v2 day": partial(one_file, "usage-v2/????-??-??.*"),
    "usage-v2 month": partial(one_file, "usage-v2/????-??.*"),
    "usage-v2 both": all_usage,
    "written-v1": marker,
    "audit-v1": audit,
}
