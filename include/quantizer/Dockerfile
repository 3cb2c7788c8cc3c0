# Build from the repository's root. torch's wheel brings its own CUDA libraries, so a plain Python is base enough.
ARG BASE_IMAGE=python:3.11.14-slim-bookworm
FROM ${BASE_IMAGE}

USER 0
COPY . /tmp/slipway
RUN python3 -m pip install --no-cache-dir --constraint /tmp/slipway/constraints.txt '/tmp/slipway[quantizer]' \
    && rm -r /tmp/slipway \
    && useradd --non-unique --uid 2000 --home-dir /tmp slipway

USER 2000
ENV PYTHONUNBUFFERED=1 HF_HUB_DISABLE_TELEMETRY=1
ENTRYPOINT ["slipway-quantize"]
