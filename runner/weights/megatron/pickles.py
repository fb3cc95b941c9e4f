"""Reading pickles and `torch.save` files without running their code, and without torch.

Every class or function that a pickle names becomes a placeholder, which only records what it is
given. A tensor is left on disk, and its placeholder says where.
"""

import contextlib
import io
import mmap
import pickle
import struct
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from runner.errors import InputError

FLOAT_STORAGES = {
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
}
ITEM_BYTES = {"Bool": 1, "Byte": 1, "Char": 1, "Short": 2, "Half": 2, "BFloat16": 2}
ITEM_BYTES |= {"Int": 4, "Float": 4, "Long": 8, "Double": 8}
ZIP_HEADER = struct.Struct("<26xHH")  # of a member: it ends with the lengths of two more fields
# What malformed content raises, in `pickle`, in `zipfile`, or where its structure is taken apart.
MALFORMED = (pickle.PickleError, zipfile.BadZipFile, struct.error, EOFError, ArithmeticError)
MALFORMED += (AttributeError, LookupError, TypeError, ValueError)  # type: ignore[assignment]


class Placeholder:
    """Stands for the result of calling `name` with `arguments`."""

    name = "object"
    arguments: tuple[Any, ...]
    state: Any  # for most classes, a dict of the attributes
    items: dict[Any, Any]  # what was put in it, if it is a mapping

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, None, {}
        return self

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        """A list's items are dropped."""

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.arguments))})"


@dataclass
class Storage:
    """The bytes that one or more tensors view."""

    file: Path
    kind: str  # such as FloatStorage
    count: int  # of elements
    start: int = 0  # in the file

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES.get(self.kind.removesuffix("Storage"), 1)


@dataclass(frozen=True)
class TensorOnDisk:
    """The arguments of `as_strided`, in elements."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def tensor_in(value: Any) -> TensorOnDisk | None:
    """Where the values are, if `value` stands for a plain floating-point tensor or parameter."""
    name = value.name if isinstance(value, Placeholder) else ""
    if name.startswith("torch._utils._rebuild_parameter"):
        return tensor_in(value.arguments[0])
    if name == "torch._utils._rebuild_tensor_v2" and value.arguments[0].kind in FLOAT_STORAGES:
        return TensorOnDisk(*value.arguments[:4])
    return None


def dict_in(value: Any) -> dict[Any, Any] | None:
    """The items, if `value` is a dict or stands for an ordered one."""
    if isinstance(value, Placeholder) and value.name == "collections.OrderedDict":
        return value.items
    return value if isinstance(value, dict) else None


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Blame `file` for what goes wrong in the block."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{file} can't be read: {error.strerror}") from error
    except MALFORMED as error:
        raise InputError(
            f"{file} is damaged, or Megatron-LM didn't write it ({type(error).__name__}: {error})"
        ) from error


def mapped(file: Path) -> mmap.mmap:
    with file.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def read_pickle(file: Path) -> Any:
    with reading(file), file.open("rb") as stream:
        return _Unpickler(stream, file).load()


def read_torch_save(file: Path, start: int = 0, length: int | None = None) -> Any:
    """What `torch.save` wrote to `file`, or to `length` bytes of it from `start`."""
    with reading(file), file.open("rb") as stream:
        section = _Section(stream, start, file.stat().st_size if length is None else length)
        is_zip = section.read(2) == b"PK"
        section.seek(0)
        return _read_zip(section, file) if is_zip else _read_before_zip(section, file)


def _read_zip(section: "_Section", file: Path) -> Any:
    with zipfile.ZipFile(section) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])), file)
    content = unpickler.load()
    for key, storage in unpickler.storages.items():
        member = members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its tensors are compressed")
        storage.start = section.start + member.header_offset
        section.seek(member.header_offset)
        storage.start += ZIP_HEADER.size + sum(ZIP_HEADER.unpack(section.read(ZIP_HEADER.size)))
    return content


def _read_before_zip(section: "_Section", file: Path) -> Any:
    """Before PyTorch 1.6: three headers, the content, the storages' keys, and then their bytes."""
    stream = io.BufferedReader(section)
    for _ in range(3):
        _Unpickler(stream, file).load()
    unpickler = _Unpickler(stream, file)
    content, keys = unpickler.load(), _Unpickler(stream, file).load()
    end = section.start + stream.tell()
    for storage in map(unpickler.storages.__getitem__, keys):
        storage.start = end + 8  # after its count
        end = storage.start + storage.count * storage.item_bytes
    if end > section.start + section.length:
        raise EOFError("it is cut short")
    return content


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], file: Path) -> None:
        super().__init__(stream)
        self.file, self.storages = file, dict[str, Storage]()

    def find_class(self, module: str, name: str) -> type[Placeholder]:
        return type("Placeholder", (Placeholder,), {"name": f"{module}.{name}"})

    def persistent_load(self, description: Any) -> Storage:
        _, kind, key, _, count, *_ = description
        storage = Storage(self.file, kind.name.rpartition(".")[2], count)
        return self.storages.setdefault(key, storage)


class _Section(io.RawIOBase):
    """`length` bytes of a file from `start`, as a file of their own."""

    def __init__(self, stream: IO[bytes], start: int, length: int) -> None:
        self.stream, self.start, self.length, self.position = stream, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.length)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        self.stream.seek(self.start + self.position)
        data = self.stream.read(max(0, min(len(buffer), self.length - self.position)))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
