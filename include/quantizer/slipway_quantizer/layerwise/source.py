"""A stage's tensors, from source files that are on disk only while they are needed."""

from concurrent.futures import Future, ThreadPoolExecutor
from operator import itemgetter
from threading import Event

import numpy as np

from slipway.planning.builds.estimates import file_lifetimes, plan_stages
from slipway.planning.builds.layout import Conversion, Layout
from slipway_quantizer.converting.blocks import all_finite, not_finite
from slipway_quantizer.converting.merge import Merge
from slipway_quantizer.layerwise.source_files import Fetch, SourceFile, open_source_file
from slipway_quantizer.streaming.readers import RANGES_AT_ONCE, TensorFile
from slipway_quantizer.threads import lanes


class Source:
    """It starts to download at once. A tensor is given out before its file is verified, so see `checks`."""

    def __init__(self, layout: Layout) -> None:
        self._checkpoint, self.stages = layout.checkpoint, plan_stages(layout)
        self._lifetimes = file_lifetimes(self.stages)
        self._waiting = list(self._lifetimes)
        self._stage_of = {step.source.name: number for number, stage in enumerate(self.stages) for step in stage.steps}
        self._file_of = {step.source.name: name for name, steps in layout.conversions.items() for step in steps}
        self._files: dict[str, SourceFile] = {}
        self._checks: dict[str, Future[None]] = {}
        # A pickle is loaded whole, and the pod has memory for one.
        at_once = 1 if any(file.pickled for file in self._checkpoint.files) else RANGES_AT_ONCE * lanes()
        self._downloads, self._verifier = ThreadPoolExecutor(at_once, "download"), ThreadPoolExecutor(1, "verify")
        self._abandoned = Event()
        self._adapter = TensorFile(adapter.repo, adapter.file) if (adapter := self._checkpoint.adapter) else None
        self.move_to(0)

    def move_to(self, number: int) -> None:
        """Drops the files that are done with, and fetches those that the stage needs, and one that a later one does."""
        for name in [name for name in self._files if self._lifetimes[name].stop <= number]:
            self._checks[name].result()
            self._files.pop(name).close()
        fetches: list[Fetch] = []
        while self._waiting and all(self._lifetimes[name].start <= number for name in self._files):
            name = self._waiting.pop(0)
            file = next(file for file in self._checkpoint.files if file.name == name)
            self._files[name] = opened = open_source_file(self._checkpoint.repo_with(file), file, self._abandoned)
            fetches += opened.fetches({each: self._stage_of[each] for each in opened.starts if each in self._stage_of})
        for _, start in sorted(fetches, key=itemgetter(0)):
            start(self._downloads)
        new = {
            name: self._verifier.submit(file.verify) for name, file in self._files.items() if name not in self._checks
        }
        self._checks = self._checks | new

    def read(self, step: Conversion, into: memoryview | None = None) -> memoryview:
        """With the adapter merged. Any thread may call it. The first stage's tensors can be read until the end."""
        file = self._file_of[step.source.name]
        data = np.empty(step.source.nbytes, np.uint8).data if into is None else into
        self._files[file].read_into(step.source, data)
        if step.updates and self._adapter:
            Merge(step, self._adapter)(data, 0)
        if step.is_run and data and not all_finite(data, step.source.dtype):
            self._checks[file].result()  # A damaged download is not the submitter's fault.
            raise not_finite(step.source.name)
        return data

    def checks(self, number: int) -> list[Future[None]]:
        """The verifications of all files that the stage, or an earlier one, has read from."""
        return [check for name, check in self._checks.items() if self._lifetimes[name].start <= number]

    def close(self) -> None:
        self._abandoned.set()
        for threads in (self._downloads, self._verifier):
            threads.shutdown(wait=False, cancel_futures=True)
        for file in self._files.values():
            file.close()
        if self._adapter:
            self._adapter.close()
