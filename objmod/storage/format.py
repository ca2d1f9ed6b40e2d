"""The file format, which docs/checkpoints.md specifies.

Every release must read the files of all earlier ones. A change that an older reader would
misread needs a new `VERSION`; a new metadata key that it may ignore does not.
"""

import concurrent.futures
import dataclasses
import json
import math
import os
import threading
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from objmod.core.base.errors import CheckpointError
from objmod.sharding.placement import is_key
from objmod.storage import plain
from objmod.storage.atomic import flush_data
from objmod.storage.buffers import aligned_empty
from objmod.storage.refusals import damaged, foreign, printable, refusal, unread

VERSION = 1
RESERVED = "objmod."  # the start of every metadata key of ours
_VERSION_FIELD = "objmod.version"
_KEYS_FIELD = "objmod.keys"
_CHECKSUMS_FIELD = "objmod.crc32"
_NUMBERS_FIELDS = "objmod.numbers", "objmod.settings"
_METADATA = "__metadata__"

_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "F4": np.dtype(jnp.float4_e2m1fn),
}
_FLOAT4 = _DTYPES["F4"]  # one to a byte in memory, two to a byte in the file
_LONGEST_HEADER = 100_000_000  # safetensors' limit
_MOST_AXES = 64  # NumPy's limit
_CHUNK = 2**20  # bytes that stay in the processor's cache between being read and being checked
_UNREADABLE = (
    *(safetensors.SafetensorError, OSError, ValueError, TypeError),
    *(RecursionError, MemoryError, OverflowError),
)


def header_limit(count: int) -> int:
    """The most bytes of JSON to parse for an object of `count` arrays.

    The longest header that safetensors allows can take many seconds and gigabytes to parse.
    """
    return min(16_000_000 + 1000 * count, _LONGEST_HEADER)


def why_unstorable(path: str, array: Any) -> str | None:
    if path == _METADATA:
        return "safetensors reserves this name; rename it"
    if is_key(array):
        is_built_in = isinstance(jax.random.key_impl(array), str)
        return None if is_built_in else "a custom kind of key; hold its jax.random.key_data instead"
    if array.dtype not in _DTYPES.values():
        return f"safetensors has no {array.dtype}; hold it as another dtype"
    if array.dtype == _FLOAT4 and (array.ndim == 0 or array.shape[-1] % 2):
        return f"safetensors stores {array.dtype} in pairs; give it an even last axis"
    return None


class Fetched(NamedTuple):
    data: dict[str, np.ndarray]  # on the host
    impls: dict[str, Any]  # of the typed keys among them


def fetched(arrays: Mapping[str, Any]) -> Fetched:
    impls = {name: jax.random.key_impl(array) for name, array in arrays.items() if is_key(array)}
    data = {name: jax.random.key_data(x) if name in impls else x for name, x in arrays.items()}
    return Fetched(jax.device_get({name: _alias(x) for name, x in data.items()}), impls)


def write(
    path: os.PathLike[str],
    arrays: Fetched,
    numbers: Sequence[dict[str, Any]],
    metadata: Mapping[str, str],
) -> None:
    data, impls = arrays
    # safetensors reads raw memory, so each buffer must be in C order and outlive the call.
    buffers = {name: _packed(np.asarray(x, order="C")) for name, x in data.items()}
    specs = {
        name: safetensors.TensorSpec(
            dtype="float4_e2m1fn_x2" if data[name].dtype == _FLOAT4 else buffer.dtype.name,
            shape=buffer.shape,
            data_ptr=buffer.ctypes.data,
            data_len=buffer.nbytes,
        )
        for name, buffer in buffers.items()
    }
    ours = {field: plain.to_json(x) for field, x in zip(_NUMBERS_FIELDS, numbers, strict=True) if x}
    of_numbers = {_METADATA: _checksum_of_numbers(ours)} if ours else {}
    room = dict.fromkeys(buffers, "0" * 8) | of_numbers  # for the real checksums
    ours |= {
        _VERSION_FIELD: str(VERSION),
        _KEYS_FIELD: json.dumps(impls),
        _CHECKSUMS_FIELD: json.dumps(room),
    }
    # The checksums are computed while the disk is busy, and so add little time.
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        safetensors.serialize_file(specs, path, {**metadata, **ours})
        checksums = pool.map(_checksum, buffers.values())
        with open(path, "r+b") as file:
            flush_data(file.fileno())
            _fill_in(file, dict(zip(buffers, checksums, strict=True)) | of_numbers)


def _alias(array: Any) -> Any:
    """Another object on the same buffers. JAX keeps a fetched copy as long as the object lives."""
    if not isinstance(array, jax.Array):
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _fill_in(file: BinaryIO, checksums: dict[str, str]) -> None:
    length, limit = int.from_bytes(file.read(8), "little"), header_limit(len(checksums))
    if length > limit:
        raise refusal(
            f"om.save made a header of {length:,} bytes, and om.load reads up to {limit:,}",
            "Keep large metadata in a file of its own, and long lists of numbers in arrays",
        )
    header = json.loads(file.read(length))
    header[_METADATA][_CHECKSUMS_FIELD] = json.dumps(checksums)
    # The shortest JSON for the same content, so it fits where safetensors' own stood.
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    file.seek(8)
    file.write(text.ljust(length))


def _checksum(buffer: np.ndarray) -> str:
    return f"{zlib.crc32(buffer.reshape(-1).view(np.uint8).data):08x}"


def _checksum_of_numbers(metadata: Mapping[str, str]) -> str:
    text = "".join(metadata.get(field, "") for field in _NUMBERS_FIELDS)
    return f"{zlib.crc32(text.encode()):08x}"


def _packed(array: np.ndarray) -> np.ndarray:
    if array.dtype != _FLOAT4:
        return array
    codes = array.view(np.uint8) & 0x0F
    return codes[..., 0::2] | codes[..., 1::2] << 4


class OpenFile:
    """A file that stays open while any entry can read it, as one kept by `convert` may, later."""

    def __init__(self, file: BinaryIO):
        self.name, self._file = file.name, file
        self.lock = threading.Lock()  # `convert` may read from several threads
        weakref.finalize(self, file.close)

    def read_into(self, chunk: np.ndarray, position: int) -> None:
        try:
            with self.lock:
                self._file.seek(position)
                count = self._file.readinto(chunk)  # pyright: ignore[reportAttributeAccessIssue]
        except OSError as error:
            raise unread(self.name, error) from None
        if count != chunk.size:
            raise damaged(self.name, "it was cut while being read")


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class StoredArray:
    """An array in an open file, not yet read."""

    file: OpenFile
    name: str
    start: int
    size: int  # in bytes
    shape: tuple[int, ...]
    dtype: Any
    key_impl: str | None
    checksum: str | None

    def read(self) -> Any:
        """A NumPy array or, for typed keys, a JAX array."""
        raw = self._read_bytes()
        if self.key_impl is not None:
            data = raw.view(np.uint32).reshape(_key_data_shape(self.shape, self.dtype))
            return jax.random.wrap_key_data(jnp.asarray(data), impl=self.key_impl)
        if self.dtype == _FLOAT4:
            raw = np.stack([raw & 0x0F, raw >> 4], axis=-1)
        elif self.dtype == bool:
            np.minimum(raw, 1, out=raw)  # XLA's logic goes wrong on any other byte
        return raw.view(self.dtype).reshape(self.shape)

    def has_bytes(self, raw: np.ndarray) -> bool:
        """Whether the file holds exactly the bytes `raw` for this array."""
        if raw.size != self.size:
            return False
        spare = np.empty(min(_CHUNK, self.size), np.uint8)
        for offset in range(0, self.size, _CHUNK):
            chunk = spare[: self.size - offset]
            try:
                self.file.read_into(chunk, self.start + offset)
            except CheckpointError:
                return False
            if not np.array_equal(chunk, raw[offset : offset + _CHUNK]):
                return False
        return True

    def _read_bytes(self) -> np.ndarray:
        # Not a memory map, through which a later change to the file would reach the model.
        try:
            raw = aligned_empty((self.size,), np.uint8)
        except MemoryError:
            raise refusal(
                f"{printable(self.name)} in {self.file.name} needs {self.size:,} bytes of memory",
                "Load it on a larger machine",
            ) from None
        crc = 0
        for offset in range(0, self.size, _CHUNK):
            self.file.read_into(chunk := raw[offset : offset + _CHUNK], self.start + offset)
            if self.checksum is not None:
                crc = zlib.crc32(chunk.data, crc)
        if self.checksum not in (None, f"{crc:08x}"):
            raise refusal(
                f"{self.file.name} is damaged: {printable(self.name)} does not match its checksum",
                f"Load another copy. If you edited the file, drop {_CHECKSUMS_FIELD} from its "
                "metadata",
            )
        return raw


class Contents(NamedTuple):
    entries: dict[str, StoredArray]
    numbers: list[dict[str, Any]]  # the state, and the settings
    is_ours: bool
    is_from_torch: bool


def contents_of(file: BinaryIO, limit: int) -> Contents:
    """What the header of `file` lists. Raises unless the file is whole and of a known version."""
    opened = OpenFile(file)
    try:
        header, offset = _header_of(file, limit)
        metadata = header.pop(_METADATA, None) or {}
        _check_version(file, metadata.get(_VERSION_FIELD, "1"))
        impls, checksums = _table(metadata, _KEYS_FIELD), _table(metadata, _CHECKSUMS_FIELD)
        entries = {
            name: _entry(opened, offset, name, info, impls.get(name), checksums.get(name))
            for name, info in header.items()
        }
        if checksums.get(_METADATA) not in (None, _checksum_of_numbers(metadata)):
            raise ValueError("its numbers do not match their checksum")
        numbers = [plain.from_json(metadata.get(field, "{}")) for field in _NUMBERS_FIELDS]
        is_ours = _VERSION_FIELD in metadata
        return Contents(entries, numbers, is_ours, not is_ours and metadata.get("format") == "pt")
    except _UNREADABLE as error:
        raise unread(file.name, error) from None


def _header_of(file: BinaryIO, limit: int) -> tuple[dict[str, Any], int]:
    """The header, and where the arrays begin."""
    start = file.read(8)
    length = int.from_bytes(start, "little")
    if length > _LONGEST_HEADER:  # as it is for any text, and for the signatures of other formats
        raise foreign(file.name, start + file.read(64))
    if limit < length <= os.fstat(file.fileno()).st_size:
        raise refusal(
            f"{file.name} has a header of {length:,} bytes, over the limit of {limit:,}",
            "Write the file again with less metadata, or in several shards",
        )
    # safetensors opens the file again, and would report a lack of descriptors as a missing file.
    os.close(os.dup(file.fileno()))
    # safetensors checks every size and offset, but cannot read float8 into NumPy.
    with safetensors.safe_open(file.name, framework="np", backend="pread"):
        return json.loads(file.read(length)), 8 + length


def _check_version(file: BinaryIO, version: str) -> None:
    if version not in map(str, range(1, VERSION + 1)):
        raise refusal(
            f"{file.name} has format version '{printable(version)}', "
            f"and this objmod reads up to {VERSION}",
            "Upgrade objmod to load it",
        )


def _table(metadata: Mapping[str, str], field: str) -> dict[str, str]:
    text = metadata.get(field, "{}")
    table = json.loads(text) if text.lstrip().startswith("{") else None  # lists nest without end
    if not isinstance(table, dict) or not all(isinstance(x, str) for x in table.values()):
        raise ValueError(f"{field} is not a JSON object of strings")
    return table


def _entry(
    file: OpenFile, offset: int, name: str, info: Any, impl: str | None, checksum: str | None
) -> StoredArray:
    (begin, end), shape = info["data_offsets"], tuple(info["shape"])
    if (dtype := _DTYPES.get(info["dtype"])) is None:
        raise refusal(
            f"{file.name} holds {printable(name)} as {info['dtype']}, which objmod cannot read",
            "Write the file again with another dtype",
        )
    # An array with no elements takes no bytes, so the file's size does not bound its other axes.
    if len(shape) > _MOST_AXES or math.prod(filter(None, shape)) >= 2**48:
        raise ValueError(f"no array can have the shape of {name}")
    if impl is not None:
        dtype = jax.random.key_dtype(impl)
        if info["dtype"] != "U32" or shape != _key_data_shape(shape[:-1], dtype):
            raise ValueError(f"{name} is not the data of {impl} keys")
        shape = shape[:-1]
    return StoredArray(file, name, offset + begin, end - begin, shape, dtype, impl, checksum)


def _key_data_shape(shape: tuple[int, ...], dtype: Any) -> tuple[int, ...]:
    return *shape, dtype.itemsize // 4
