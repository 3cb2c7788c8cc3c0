"""`slipway-tidy-cache`, which runs on each node that has a cache, and removes the builds that were deleted from S3."""

import argparse
import logging
import signal
import sys
import time
from pathlib import Path

from slipway.core.errors import SlipwayError
from slipway.pod_main import program
from slipway.storage.cache import NodeCache, S3Address
from slipway.storage.formats import MANIFEST_NAME
from slipway.storage.uris import open_store

log = logging.getLogger(__name__)

_EVERY_S = 30


def tidy(cache: NodeCache) -> None:
    cache.drop_deleted(_may_exist)


def _may_exist(uri: str, address: S3Address | None) -> bool:
    try:
        return open_store(uri, **dict(address or {})).read(MANIFEST_NAME) is not None
    except SlipwayError as error:
        log.warning("%s", error.message)
        return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="slipway-tidy-cache", description=__doc__)
    parser.add_argument("cache", type=Path, metavar="CACHE", help="the cache's folder")
    cache = NodeCache(parser.parse_args().cache)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with program("cache"):
        while True:
            tidy(cache)
            time.sleep(_EVERY_S)


if __name__ == "__main__":
    main()
