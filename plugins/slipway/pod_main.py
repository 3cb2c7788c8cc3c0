"""What the pods' programs share: how they log, and how they end."""

import logging
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from slipway.core.errors import SlipwayError

LEAST_DRAIN_S = 5
"""How long a predictor goes on serving after SIGTERM, even if it is idle."""
READY = "Ready after %.1f s, on port %d"
DOWNLOADED = "Downloaded the builds in %.0f s"
"""The predictor logs this. If it is late, Airflow looks for it to tell slow S3 from a slow model."""
PROGRESS = "%s of %s at %s/s, %.0f s left"
"""The quantizer logs this, and a submission's page shows the latest."""


def raise_file_limit() -> None:
    """containerd leaves a soft limit of 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@contextmanager
def program(stage: str) -> Iterator[None]:
    """On an error, exit with its owner's code. In a pod, the last line of the log tells Airflow the cause."""
    logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stderr)
    for chatty in ("httpx", "botocore"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    try:
        yield
    except Exception as error:
        if not isinstance(error, SlipwayError):
            logging.getLogger(__name__).exception("Unexpected error")
        failure = SlipwayError.of(error).at(stage)
        print(failure, file=sys.stderr, flush=True)
        if not sys.stderr.isatty():
            print(failure.as_log_line(), file=sys.stderr, flush=True)
        raise SystemExit(failure.owner.exit_code) from None
