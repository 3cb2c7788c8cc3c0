"""For chores that do not depend on each other."""

import logging
from collections.abc import Callable, Iterable

from slipway.core.errors import SlipwayError

log = logging.getLogger(__name__)


def despite_failures(steps: Iterable[Callable[[], object]]) -> None:
    """Takes every step, and then raises the first failure."""
    errors = []
    for step in steps:
        try:
            step()
        except Exception as error:
            log.warning("%s", SlipwayError.of(error).message, exc_info=not isinstance(error, SlipwayError))
            errors.append(error)
    if errors:
        raise errors[0]
