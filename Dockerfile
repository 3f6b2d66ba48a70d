# docker build -t shoal:0.1.0-cuda .
# docker build -t shoal:0.1.0-cpu --build-arg DEVICE=cpu .
ARG DEVICE=cuda
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

FROM base AS compiler
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

FROM compiler AS wheel
WORKDIR /src
COPY LICENSE MANIFEST.in README.md constraints.txt pyproject.toml setup.py ./
COPY cluster cluster
COPY engine engine
COPY protos protos
COPY worker worker
# Libraries come at the versions that were tested. torch is an argument, and chooses its Triton.
RUN python -m pip wheel --no-deps --wheel-dir dist . \
    && grep -vE '^(torch|triton)==' constraints.txt > dist/constraints.txt

FROM base AS cpu
ENV DEFAULT_TORCH_INDEX=https://download.pytorch.org/whl/cpu

# PyPI's torch brings CUDA's libraries and Triton, which compiles its launchers at run time.
FROM compiler AS cuda
ENV DEFAULT_TORCH_INDEX=https://pypi.org/simple \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX
WORKDIR /tmp
RUN python -m pip install --index-url "${TORCH_INDEX:-$DEFAULT_TORCH_INDEX}" "torch==$TORCH_VERSION"
RUN --mount=from=wheel,source=/src/dist,target=dist \
    python -m pip install --constraint dist/constraints.txt "torch==$TORCH_VERSION" dist/*.whl
# The wheel builds even when its kernels do not, and would then run slowly.
RUN python -c "import torch; from shoal.worker.kernels import load_kernels; \
assert load_kernels(torch.device('cpu'), torch.float32, threads=1).name.startswith('cpu-')"

# Without that file in its home, a Ray head probes the cloud's metadata addresses.
RUN useradd --uid 1000 --user-group --create-home shoal \
    && chmod 755 /home/shoal \
    && echo '{}' > /home/shoal/ray_bootstrap_config.yaml \
    && install --directory --owner shoal --group shoal /cache
USER 1000:1000
WORKDIR /home/shoal
# torch wants a user name, which a pod that runs under another id would not have.
ENV HOME=/home/shoal USER=shoal HF_HOME=/cache/huggingface SHOAL_HOST=0.0.0.0 \
    RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1
EXPOSE 8000 9000
ENTRYPOINT ["shoal"]
CMD ["serve"]
