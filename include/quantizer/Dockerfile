# Build from the repository's root. torch's wheel brings its own CUDA libraries, so a plain Python is base enough.
ARG BASE_IMAGE=python:3.11.14-slim-bookworm
FROM ${BASE_IMAGE}

USER 0
# Triton compiles a launcher in C for each kernel: for GPTQ's, and for those that torch itself uses.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
COPY . /tmp/slipway
RUN python3 -m pip install --no-cache-dir --constraint /tmp/slipway/constraints.txt '/tmp/slipway[quantizer]' \
    && rm -r /tmp/slipway \
    && useradd --non-unique --uid 2000 --home-dir /tmp slipway

USER 2000
ENV PYTHONUNBUFFERED=1 HF_HUB_DISABLE_TELEMETRY=1
# GKE mounts the driver there. NVIDIA's container runtime mounts it where the loader looks anyway.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["slipway-quantize"]
