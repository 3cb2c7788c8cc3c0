"""What `/metrics` shows. It needs no key, so it names no model and no key."""

import prometheus_client as prometheus


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "slipway_gateway_requests", "Calls, by status.", ["status"], registry=registry
        )
        for status in (200, 401, 429, 502, 503):  # A series that appears with its first error would hide that error.
            self.requests.labels(status)
        self.open = prometheus.Gauge("slipway_gateway_requests_open", "Calls under way.", registry=registry)
        self.retries = prometheus.Counter("slipway_gateway_retries", "Tries that a replica failed.", registry=registry)
        self.unrecorded = prometheus.Counter(
            "slipway_gateway_unrecorded", "Requests that waited too long for the ledger.", registry=registry
        )
        self.unkept = prometheus.Counter(
            "slipway_gateway_unkept", "Texts that waited too long for S3.", registry=registry
        )
        self.last_read = prometheus.Gauge(
            "slipway_gateway_last_read_time", "When keys and routes were last read.", registry=registry
        )
        self.last_write = prometheus.Gauge(
            "slipway_gateway_last_write_time", "When no counts were last waiting to be written.", registry=registry
        )
