"""Progress: a bar on a terminal, and a line every few seconds in a log."""

import logging
import sys
import threading
import time
from typing import Self

from slipway.core.text import format_size
from slipway.pod_main import PROGRESS

log = logging.getLogger(__name__)

_LINE_EVERY_S = 5


class Progress:
    def __init__(self, total_bytes: int) -> None:
        self._total, self._done, self._kept = total_bytes, 0, 0
        self._started = self._last_line = time.monotonic()
        self._bar, self._counting = None, threading.Lock()
        if sys.stderr.isatty():
            from rich import console, progress

            columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
            self._bar = progress.Progress(
                *columns, progress.TimeRemainingColumn(), console=console.Console(stderr=True)
            )
            self._task = self._bar.add_task("", total=total_bytes)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not error_type:
            self._done = self._total
            self._show()
        if self._bar:
            self._bar.stop()

    def keep(self, count: int) -> None:
        """Counts bytes that an earlier try finished. They are left out of the rate."""
        with self._counting:
            self._kept += count
        self.advance(count)

    def advance(self, count: int) -> None:
        with self._counting:
            self._done += count
            if self._bar or time.monotonic() - self._last_line >= _LINE_EVERY_S:
                self._show()

    def _show(self) -> None:
        if self._bar:
            self._bar.update(self._task, completed=self._done)
            return
        self._last_line = time.monotonic()
        rate = max((self._done - self._kept) / (self._last_line - self._started), 1)
        left_s = (self._total - self._done) / rate
        log.info(PROGRESS, format_size(self._done), format_size(self._total), format_size(rate), left_s)
