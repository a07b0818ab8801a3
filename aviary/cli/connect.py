"""Finds the running service that a managing command is for."""

import os

from aviary.cluster.records import ServiceRecord, find_record
from aviary.config.service import ADMIN_READ_VARIABLE, ADMIN_VARIABLE
from aviary.errors import SetupError
from aviary.service.control import Control


def is_url(address: str | None) -> bool:
    """Return whether an address is a service's HTTP URL, as opposed to a Ray cluster's address."""
    return bool(address and address.startswith(("http://", "https://")))


def admin_credential(address: str | None) -> str | None:
    """Return the environment's admin credential if `address` is an HTTP URL, or else None."""
    given = os.environ.get(ADMIN_VARIABLE, "").strip() or os.environ.get(ADMIN_READ_VARIABLE, "").strip()
    return given if given and is_url(address) else None


def connect(address: str | None) -> tuple[Control, ServiceRecord | None]:
    """Return a client that manages the running service, over HTTP, a local socket or Ray.

    The second item is the service's process record, if it runs on this machine, embedded or on a Ray cluster
    of its own. For Ray, this process joins the cluster. Raise SetupError if no service runs.
    """
    if address and (credential := admin_credential(address)):
        from aviary.cli.admin_client import HttpControl

        return HttpControl(address, credential), None
    record = find_record(address)
    if record and record.is_embedded:
        from aviary.deployers.embedded.control import SocketControl

        return SocketControl(record), record
    if is_url(address) and not record:
        raise SetupError(
            f"No service of this machine is at {address}. For one elsewhere, set {ADMIN_VARIABLE}."
        )
    from aviary.cluster.connection import join_cluster

    joined, record = join_cluster(address)  # It makes Ray's settings, so Ray is imported after it.
    from aviary.deployers.ray.control import RayControl

    if not joined or not (control := RayControl.find()):
        raise SetupError("Aviary is not running here. Start it with `aviary run`, or name it with --address.")
    return control, record
