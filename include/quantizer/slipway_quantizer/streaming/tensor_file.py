"""One weight file's tensors, read in any order. They wait on disk, since a download is verified only as a whole."""

import os
from contextlib import closing
from itertools import accumulate
from tempfile import TemporaryFile
from threading import Event

import numpy as np

from slipway.checkpoint.weights.files import WeightFile
from slipway.checkpoint.weights.tensors import Tensor
from slipway.hub.repo import Repo
from slipway_quantizer.converting.blocks import not_finite
from slipway_quantizer.converting.floats import Array, bits_type, from_bits
from slipway_quantizer.streaming.readers import open_tensors

_COPY_BYTES = 4 << 20


class TensorFile:
    def __init__(self, repo: Repo, file: WeightFile, abandoned: Event | None = None) -> None:
        *starts, total = accumulate((tensor.nbytes for tensor in file.tensors), initial=0)
        self.starts = dict(zip((tensor.name for tensor in file.tensors), starts, strict=True))
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        buffer = memoryview(bytearray(_COPY_BYTES))
        with closing(open_tensors(repo, file)) as reader:
            for start in range(0, total, _COPY_BYTES):
                if abandoned and abandoned.is_set():
                    return
                reader.read_into(piece := buffer[: total - start])
                self._file.write(piece)
            reader.verify()

    def read_bytes(self, tensor: Tensor) -> memoryview:
        data = np.empty(tensor.nbytes, np.uint8).data
        for start in range(0, len(data), _COPY_BYTES):  # One call reads at most 2 GB.
            os.preadv(self._file.fileno(), [data[start : start + _COPY_BYTES]], self.starts[tensor.name] + start)
        return data

    def read(self, tensor: Tensor) -> Array:
        """As 32-bit floats."""
        bits = np.frombuffer(self.read_bytes(tensor), bits_type(tensor.dtype))
        if not np.isfinite(values := from_bits(np, bits, tensor.dtype).reshape(tensor.shape)).all():
            raise not_finite(tensor.name)
        return values

    def close(self) -> None:
        self._file.close()
