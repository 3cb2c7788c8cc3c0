"""What the gate measured."""

from slipway.chat.protocol import Abilities
from slipway.core.frozen import Frozen
from slipway.planning.workload import Workload


class Stress(Frozen):
    requests: int
    failed: int
    percentiles: dict[str, float]
    mean_s: float
    limit_s: float
    percentile: int
    """The percentile that is compared with the limit."""
    passed: bool
    latencies_s: tuple[float, ...]
    sample_replies: tuple[str, ...]
    bits_per_byte: float | None = None
    """How well the served model predicts a fixed text."""
    drift: float | None = None
    """The mean absolute difference between its log-probabilities of that text and the build's own."""
    reply_loss: float | None = None
    """How unlikely the model itself finds its replies: the median of their mean, in nats a token."""
    requests_per_s: float | None = None
    """The most that one replica served within the latency limit."""
    tokens_per_s: float | None = None
    """Of the replies that it gave at that rate."""
    concurrency: int | None = None
    """How many requests were open at once for that."""
    workload: Workload | None = None
    """The size of the requests. None in a report from ledger 0004, where they had the submission's limits."""
    full_window_s: float | None = None
    """How long one prompt of `max_input_tokens` took. None where that needed no proof."""
    abilities: Abilities | None = None
    """What the service claims, and has been tried for. The report repeats it."""
