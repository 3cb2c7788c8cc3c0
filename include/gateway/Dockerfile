# Build from the repository's root.
ARG BASE_IMAGE=python:3.11.14-slim-bookworm
FROM ${BASE_IMAGE}

USER 0
COPY . /tmp/slipway
RUN python3 -m pip install --no-cache-dir --constraint /tmp/slipway/constraints.txt '/tmp/slipway[gateway]' \
    && rm -r /tmp/slipway \
    && useradd --non-unique --uid 2000 --home-dir /tmp slipway

USER 2000
# Outside its image the gateway listens on loopback only.
ENV PYTHONUNBUFFERED=1 SLIPWAY_LISTEN_HOST=0.0.0.0
EXPOSE 8080
ENTRYPOINT ["slipway-gateway"]
