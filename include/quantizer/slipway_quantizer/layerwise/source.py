"""A stage's tensors, from source files that are on disk only while they are needed."""

from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event

from slipway.checkpoint.reader import Checkpoint
from slipway.planning.builds.stages import Stage, file_lifetimes
from slipway_quantizer.converting.blocks import all_finite, not_finite
from slipway_quantizer.converting.merge import Merge
from slipway_quantizer.streaming.tensor_file import TensorFile


class Source:
    def __init__(self, checkpoint: Checkpoint, stages: list[Stage]) -> None:
        self._checkpoint, self._stages, self._lifetimes = checkpoint, stages, file_lifetimes(stages)
        self._waiting = list(self._lifetimes)
        self._files: dict[str, Future[TensorFile]] = {}
        self._thread, self._abandoned = ThreadPoolExecutor(1, "fetch"), Event()
        self._fetch_for(0)
        self._adapter = TensorFile(adapter.repo, adapter.file) if (adapter := checkpoint.adapter) else None

    def read(self, number: int) -> dict[str, memoryview]:
        """By each tensor's name in the source, with the adapter merged. Stages must be read in order."""
        self._fetch_for(number)
        files, tensors = [self._files[name].result() for name in self._stages[number].files], {}
        for step in self._stages[number].steps:
            name = step.source.name
            tensors[name] = data = next(file for file in files if name in file.starts).read_bytes(step.source)
            if step.updates and self._adapter:
                Merge(step, self._adapter)(data, 0)
            if step.is_run and data and not all_finite(data, step.source.dtype):
                raise not_finite(name)
        for name in [name for name in self._files if self._lifetimes[name][-1] == number]:
            self._files.pop(name).result().close()
        return tensors

    def close(self) -> None:
        self._abandoned.set()
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._adapter:
            self._adapter.close()

    def _fetch_for(self, number: int) -> None:
        """Those that the stage needs, and one that a later stage does."""
        while self._waiting and all(self._lifetimes[name].start <= number for name in self._files):
            name = self._waiting.pop(0)
            file = next(file for file in self._checkpoint.files if file.name == name)
            self._files[name] = self._thread.submit(TensorFile, self._checkpoint.repo_with(file), file, self._abandoned)
