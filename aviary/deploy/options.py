"""What a manifest needs to know that model files do not say."""

import re
from dataclasses import dataclass

from aviary.errors import SetupError

_NAME = re.compile(r"[a-z]([a-z0-9-]{0,45}[a-z0-9])?")  # KubeRay adds 16 characters to make a service's name.
_CLAIM = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_ADDRESS = re.compile(r"(rediss?://)?[\w.-]+:\d{1,5}", re.ASCII)
_IMAGE = re.compile(r"\w[\w.:/@-]*", re.ASCII)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    name: str
    image: str
    gpu_image: str
    gpu: bool
    cpus: int
    memory_gib: int | None
    weights_claim: str | None
    disk_gib: int | None = None
    tpu_image: str = "aviary:tpu"
    state: str | None
    redis: str | None = None
    tls_secret: str | None = None
    client_namespaces: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """Raise SetupError for options that Kubernetes would refuse, or that conflict."""
        if not _NAME.fullmatch(self.name):
            raise SetupError(
                "--name must have at most 47 lower-case letters, digits and hyphens, and begin with a letter."
            )
        if self.weights_claim is not None and not _CLAIM.fullmatch(self.weights_claim):
            raise SetupError("--weights-claim must be the name of a PersistentVolumeClaim.")
        for flag, image in (
            ("--image", self.image),
            ("--gpu-image", self.gpu_image),
            ("--tpu-image", self.tpu_image),
        ):
            if not _IMAGE.fullmatch(image):
                raise SetupError(f"{flag} must look like REGISTRY/NAME:TAG.")
        if self.state is not None and not self.state.startswith(("s3://", "/")):
            raise SetupError("--state must be an s3:// URI, or an absolute path in the head pod.")
        if not all(map(_NAMESPACE.fullmatch, self.client_namespaces)):
            raise SetupError("--client-namespace must be the name of a namespace.")
        if self.redis is not None and not _ADDRESS.fullmatch(self.redis):
            raise SetupError(
                f"--redis must be HOST:PORT. Its password is REDIS_PASSWORD in {self.name}-credentials."
            )
        if self.redis and not (self.state or "").startswith("s3://"):
            raise SetupError("--redis puts routers in pods of their own, so --state must be an s3:// URI.")
        if self.tls_secret is not None and not _CLAIM.fullmatch(self.tls_secret):
            raise SetupError("--tls-secret must be the name of a Secret.")
        if self.tls_secret and not self.redis:
            raise SetupError(
                "--tls-secret is for the routers' own pods. Add --redis, or end TLS at an Ingress."
            )
