"""An adapter's tensors, read in any order. The base decides the order, so the adapter waits on disk."""

import os
from contextlib import closing
from itertools import accumulate
from tempfile import TemporaryFile

import numpy as np

from slipway.checkpoint.adapter import Adapter
from slipway.checkpoint.tensors import Tensor
from slipway.core.errors import Code, SlipwayError
from slipway_quantizer.floats import Array, bits_type, from_bits
from slipway_quantizer.readers import open_tensors

_COPY_BYTES = 4 << 20


class AdapterTensors:
    def __init__(self, adapter: Adapter) -> None:
        tensors = adapter.file.tensors
        *starts, total = accumulate((tensor.nbytes for tensor in tensors), initial=0)
        self._starts = dict(zip((tensor.name for tensor in tensors), starts, strict=True))
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        buffer = memoryview(bytearray(_COPY_BYTES))
        with closing(open_tensors(adapter.repo, adapter.file)) as reader:
            for start in range(0, total, _COPY_BYTES):
                reader.read_into(piece := buffer[: total - start])
                self._file.write(piece)
            reader.verify()

    def read(self, tensor: Tensor) -> Array:
        """As 32-bit floats."""
        data = os.pread(self._file.fileno(), tensor.nbytes, self._starts[tensor.name])
        values = from_bits(np, np.frombuffer(data, bits_type(tensor.dtype)), tensor.dtype).reshape(tensor.shape)
        if not np.isfinite(values).all():
            remedy = "Training probably overflowed. Submit a sound adapter."
            raise SlipwayError(Code.BAD_WEIGHTS, f"{tensor.name} holds NaN or infinite values.", remedy)
        return values

    def close(self) -> None:
        self._file.close()
