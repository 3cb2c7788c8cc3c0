"""What `/metrics` shows."""

import prometheus_client as prometheus

_SECONDS = (*prometheus.Histogram.DEFAULT_BUCKETS[:-1], 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "slipway_requests", "Requests to the model, by status.", ["status"], registry=registry
        )
        for status in (200, 429, 500):  # A rate over a series that appears with its first error would miss that error.
            self.requests.labels(status)
        self.open = prometheus.Gauge("slipway_requests_open", "Instances, running or queued.", registry=registry)
        self.queued = prometheus.Gauge("slipway_requests_queued", "Instances that wait.", registry=registry)
        self.input_tokens = prometheus.Counter("slipway_input_tokens", "Tokens of prompts.", registry=registry)
        self.output_tokens = prometheus.Counter(
            "slipway_output_tokens", "Tokens of replies that were chosen.", registry=registry
        )
        self.seconds = prometheus.Histogram(
            "slipway_request_seconds", "Time to a whole answer, queue included.", registry=registry, buckets=_SECONDS
        )
        self.first_token_seconds = prometheus.Histogram(
            "slipway_time_to_first_token_seconds",
            "Time to the first token, queue included.",
            registry=registry,
            buckets=_SECONDS,
        )
