"""What is known of a tensor without reading it, from safetensors headers of a bounded total size."""

import json
import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from slipway.core.errors import Code, SlipwayError
from slipway.core.text import format_size, quote
from slipway.hub.repo import Repo

# The largest published models, with over 100,000 tensors, have about 20 MB.
MAX_TOTAL_HEADER_BYTES = 32_000_000
FLOATS = ("BF16", "F16", "F32")
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("BF16", "F16", "I16", "U16"), 2),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("F64", "I64", "U64"), 8),
}
MAX_HEADER_BYTES = 16_000_000
_FIRST_READ_BYTES = 64 * 1024
_Count = Annotated[int, Field(ge=0, strict=True)]


class HeaderBudget:
    def __init__(self, repo: str) -> None:
        self._repo, self._spent, self._lock = repo, 0, threading.Lock()

    def spend(self, header_bytes: int) -> None:
        """Call it before the header is parsed. Safe to call from several threads."""
        with self._lock:
            self._spent += header_bytes
            if self._spent > MAX_TOTAL_HEADER_BYTES:
                limit = format_size(MAX_TOTAL_HEADER_BYTES)
                message = f"The headers of the weight files in {self._repo} have more than {limit} in all."
                raise SlipwayError(Code.TOO_LARGE, message, "Save the model again, without extra tensors or metadata.")


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]


class _Entry(TypedDict):
    dtype: str
    shape: Annotated[tuple[_Count, ...], Field(max_length=8)]
    data_offsets: tuple[_Count, _Count]


_ENTRIES = TypeAdapter(dict[str, _Entry])


def read_header(repo: Repo, name: str, budget: HeaderBudget) -> list[Tensor]:
    """A safetensors file's tensors in the order of their bytes, which run without a gap to the file's end."""
    length = repo.files[name].size
    first = repo.read(name, 0, _FIRST_READ_BYTES)
    repo.refuse_pointer(name, first)
    end = 8 + int.from_bytes(first[:8], "little")
    if end > min(length, MAX_HEADER_BYTES):
        raise repo.damaged(
            name, f"is cut off or not safetensors: it has {format_size(length)}, and no header that fits"
        )
    budget.spend(end)
    try:
        header = json.loads(first[8:end] + repo.read(name, len(first), end - len(first)))
        entries = _ENTRIES.validate_python({key: value for key, value in header.items() if key != "__metadata__"})
    except (ValueError, AttributeError, RecursionError, ValidationError):
        raise repo.damaged(name, "has a corrupt header") from None
    tensors, position = [], 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        tensor = Tensor(key, entry["dtype"], entry["shape"])
        if tensor.dtype not in ITEM_BYTES or entry["data_offsets"] != (position, position + tensor.nbytes):
            raise repo.damaged(name, f"has a corrupt header: the type or place of {quote(key)} is wrong")
        tensors.append(tensor)
        position += tensor.nbytes
    if end + position != length:
        state = "is cut off" if length < end + position else "is too long"
        raise repo.damaged(name, f"{state}: it has {length:,} bytes, and its header describes {end + position:,}")
    return tensors


def write_header(tensors: Iterable[Tensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for tensor in tensors:
        offsets = (position, position := position + tensor.nbytes)
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
