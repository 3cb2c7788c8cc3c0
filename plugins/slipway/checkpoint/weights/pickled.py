"""Lists the tensors of a PyTorch `.bin` file without torch. Nothing that its pickle names is imported or run."""

import io
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from typing import Any

from slipway.checkpoint.weights.tensors import ITEM_BYTES, HeaderBudget, Tensor
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import quote
from slipway.hub.repo import Repo

_MAX_PICKLE_BYTES = 2_000_000
_STORAGES = {
    "BFloat16Storage": "BF16",
    "HalfStorage": "F16",
    "FloatStorage": "F32",
    "DoubleStorage": "F64",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
}


class _ForeignObjectError(Exception):
    pass


class _TensorsOnly(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.storage_bytes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda dtype, _offset, shape, *_: Tensor("", dtype, tuple(map(int, shape)))
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", storage if storage in _STORAGES:
                return _STORAGES[storage]
        raise _ForeignObjectError(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        _, dtype, key, _, elements = pid[:5]
        self.storage_bytes[key] = int(elements) * ITEM_BYTES[dtype]
        return dtype


class _RangedFile(io.RawIOBase):
    """As much of a file as `zipfile` needs to find one member."""

    def __init__(self, repo: Repo, name: str) -> None:
        self._repo, self._name, self._position = repo, name, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._repo.files[self._name].size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._repo.read(self._name, self._position, min(size, _MAX_PICKLE_BYTES) if size >= 0 else 1 << 17)
        self._position += len(data)
        return data


def read_pickled(repo: Repo, name: str, budget: HeaderBudget) -> list[Tensor]:
    first = repo.read(name, 0, 64)
    repo.refuse_pointer(name, first)
    try:
        data = _from_zip(repo, name) if first.startswith(b"PK") else _from_legacy(repo, name)
        budget.spend(len(data))
        unpickler = _TensorsOnly(data)
        state = unpickler.load()
        if not isinstance(state, dict):
            raise _ForeignObjectError(type(state).__name__)
        for key, value in state.items():
            if not isinstance(key, str) or not isinstance(value, Tensor):
                raise _ForeignObjectError(str(key))
    except SlipwayError:
        raise
    except _ForeignObjectError as error:
        raise SlipwayError(
            Code.UNSUPPORTED_WEIGHTS,
            f"{name} in {repo.name} holds {quote(str(error))}, which is not a tensor. Pickled code is never run.",
            "Save the model with `save_pretrained`, which writes safetensors.",
        ) from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise repo.damaged(name, "is cut off, or is not a PyTorch checkpoint") from error
    if sum(unpickler.storage_bytes.values()) > repo.files[name].size:
        raise repo.damaged(name, "is cut off: it is smaller than the tensors that it lists")
    return [Tensor(key, value.dtype, value.shape) for key, value in state.items()]


def _from_zip(repo: Repo, name: str) -> bytes:
    with zipfile.ZipFile(_RangedFile(repo, name)) as archive:
        member = next(member for member in archive.namelist() if member.endswith("/data.pkl"))
        with archive.open(member) as file:
            return _next_pickle(io.BytesIO(file.read(_MAX_PICKLE_BYTES)))


def _from_legacy(repo: Repo, name: str) -> bytes:
    """Before PyTorch 1.6: a magic number, a version, facts about the machine, and then the object."""
    file = io.BytesIO(repo.read(name, 0, _MAX_PICKLE_BYTES))
    return [_next_pickle(file) for _ in range(4)][-1]


def _next_pickle(file: io.BytesIO) -> bytes:
    start = file.tell()
    for opcode, argument, _ in pickletools.genops(file):
        # The unpickler allocates its memo up to any index that it is given.
        if opcode.name.endswith("PUT") and int(argument or 0) > _MAX_PICKLE_BYTES:
            raise pickle.UnpicklingError("memo index out of range")
    return file.getvalue()[start : file.tell()]
