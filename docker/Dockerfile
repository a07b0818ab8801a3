# From the root of the checkout:
#   docker build --file docker/Dockerfile --target cpu --tag aviary:cpu .
#   docker build --file docker/Dockerfile --target cuda --tag aviary:cuda .
#   docker build --file docker/Dockerfile --target tpu --tag aviary:tpu .

# Ray needs the same Python on every node, so all the images have this base. torch brings CUDA's libraries.
FROM python:3.11-slim-bookworm AS base

FROM base AS compiler
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt ./
COPY docker/install-torch.sh docker/

FROM compiler AS build-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN docker/install-torch.sh /opt/aviary "$TORCH_INDEX"
COPY . .
RUN docker/install-aviary.sh /opt/aviary

FROM build-cpu AS build-tpu
RUN docker/install-aviary.sh /opt/aviary tpu

FROM compiler AS build-cuda
RUN docker/install-torch.sh /opt/aviary
COPY . .
RUN docker/install-aviary.sh /opt/aviary

# vLLM pins its own torch and transformers, so it has an environment of its own.
FROM base AS build-vllm
RUN python -m venv /opt/vllm && /opt/vllm/bin/pip install --no-cache-dir vllm==0.32.0

FROM base AS runtime
# KubeRay's default probes call wget, and Ray's cluster launcher calls rsync and ssh, from a login shell,
# which resets PATH. Without the bootstrap file, a Ray head asks cloud metadata services where it is.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client procps rsync tini wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --shell /bin/bash --uid 1000 aviary \
    && install --directory --owner aviary --group aviary /weights /state \
    && echo 'PATH=/opt/aviary/bin:/usr/local/bin:/usr/bin:/bin' > /etc/profile.d/aviary.sh \
    && echo '{}' > /home/aviary/ray_bootstrap_config.yaml \
    && chown aviary /home/aviary/ray_bootstrap_config.yaml
ENV PATH=/opt/aviary/bin:$PATH \
    HF_HOME=/weights/huggingface \
    AVIARY_CACHE=/weights/aviary \
    AVIARY_STATE=/state \
    RAY_USAGE_STATS_ENABLED=0
USER 1000
WORKDIR /home/aviary
VOLUME /weights
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["wget", "--quiet", "--no-proxy", "--tries=1", "--output-document=-", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["tini", "--"]
CMD ["aviary", "run", "--host", "0.0.0.0", "--model", "SmolLM2-135M-Instruct"]

FROM runtime AS cuda
USER 0
# Triton compiles each kernel's launcher with a C compiler, and vLLM's torch.compile needs one for C++.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*
USER 1000
# GKE mounts the driver in these folders, and does not tell the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    TRITON_CACHE_DIR=/weights/triton \
    VLLM_CACHE_ROOT=/weights/vllm \
    AVIARY_VLLM=/opt/vllm/bin/vllm
COPY --from=build-vllm /opt/vllm /opt/vllm
COPY --from=build-cuda /opt/aviary /opt/aviary

FROM runtime AS tpu
COPY --from=build-tpu /opt/aviary /opt/aviary

FROM runtime AS cpu
COPY --from=build-cpu /opt/aviary /opt/aviary
