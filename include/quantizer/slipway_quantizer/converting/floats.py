"""Float formats, handled through their bits: numpy has no bf16 or fp8, and is slow at fp16.

`xp` is numpy or torch, and an `Array` is one of its own.
"""

from typing import Any

Array = Any

FP8_MAX = 448.0


def bits_type(dtype: str) -> str:
    return "int32" if dtype == "F32" else "int16"


def widen(xp: Any, bits: Array, dtype: str, out: Array) -> None:
    """Turn a stored float's bits into 32-bit floats. fp16's NaN and infinity come out as 65,536 or more."""
    wide = out.view(xp.int32)
    wide[...] = bits
    if dtype == "BF16":
        wide <<= 16
    elif dtype == "F16":
        wide <<= 13
        wide &= ~0x70000000  # The copies of the sign.
        out *= 2.0**112  # The difference between the exponents' biases.


def from_bits(xp: Any, bits: Array, dtype: str) -> Array:
    """For a few values, NaN and infinity among them."""
    if dtype == "F16":
        return xp.asarray(bits.view(xp.float16), dtype=xp.float32)
    return (xp.asarray(bits, dtype=xp.int32) << (16 if dtype == "BF16" else 0)).view(xp.float32)


def to_bits(xp: Any, values: Array, dtype: str) -> Array:
    """Rounds to the nearest, and a tie to the even one."""
    if dtype == "F16":
        return xp.asarray(values, dtype=xp.float16).view(xp.int16)
    bits = values.view(xp.int32)
    return xp.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, dtype=xp.int16) if dtype == "BF16" else bits


def round_to_fp8(xp: Any, x: Array, out: Array, spare: Array) -> None:
    """Round to E4M3's grid by adding and taking away a number so large that the lower bits fall off."""
    xp.bitwise_and(x.view(xp.int32), 0x7F800000, out=spare.view(xp.int32))
    xp.clip(spare, 2.0**-6, FP8_MAX, out=spare)
    spare *= 1.5 * 2**20
    xp.add(x, spare, out=out)
    out -= spare


def encode_fp8(xp: Any, q: Array, out: Array, spare: Array) -> None:
    """Write the bytes of values that are on E4M3's grid. Uses up q."""
    q *= 2.0**-120  # The difference between the exponents' biases.
    bits, sign = q.view(xp.int32), spare.view(xp.int32)
    xp.bitwise_right_shift(bits, 24, out=sign)
    sign &= 0x80
    bits >>= 20
    bits |= sign
    out[...] = bits
