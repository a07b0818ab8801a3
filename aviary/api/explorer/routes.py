"""The Explorer: a page for trying and comparing models."""

from aviary.api.backend import Backend
from aviary.api.mount import Mount
from aviary.config.service import ServiceConfig


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    return Mount()
