"""The buffers for one chunk of a tensor, before and after conversion."""

from typing import NamedTuple

import numpy as np

from slipway.core.errors import Code, SlipwayError

# By a float's type: the integer of its size, and its exponent's bits, which are all set only in NaN and infinity.
_EXPONENTS = {"BF16": (np.int16, 0x7F80), "F16": (np.int16, 0x7C00), "F32": (np.int32, 0x7F800000)}


class Block:
    def __init__(self, size: int) -> None:
        self.source = np.empty(size, np.uint8).data
        self.stored = np.empty(size // 2, np.uint8).data

    def room_for(self, length: int) -> memoryview:
        """It grows only for a tensor that must be merged whole."""
        if length > len(self.source):
            self.source = np.empty(length, np.uint8).data
        return self.source[:length]


class Converted(NamedTuple):
    data: memoryview
    scales: bytes = b""
    squared_error: float = 0
    squared_weight: float = 0


def not_finite(name: str) -> SlipwayError:
    remedy = "Training or a conversion to fp16 probably overflowed. Submit a sound checkpoint."
    return SlipwayError(Code.BAD_WEIGHTS, f"{name} holds NaN or infinite values.", remedy)


def all_finite(data: memoryview, dtype: str) -> bool:
    if dtype not in _EXPONENTS:
        return True
    integer, exponent = _EXPONENTS[dtype]
    bits = np.frombuffer(data, integer)
    # Read as signed, the largest is the largest positive float. Read as unsigned, it is the most negative.
    extremes = int(bits.max()), int(bits.view(f"u{bits.itemsize}").max())
    return all(each & exponent != exponent for each in extremes)
