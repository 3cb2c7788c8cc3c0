"""Pauses Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A large model's tensors make a million objects and no garbage. Collecting meanwhile doubles preflight's time.

    It acts on the whole process, so it is only for a task or a command, and never for a server.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
