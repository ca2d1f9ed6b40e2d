"""The file format, which docs/checkpoints.md specifies.

Every release must read the files of all earlier ones. A change that an older reader would
misread needs a new `VERSION`; a new metadata key that it may ignore does not.
"""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from objmod.core.errors import CheckpointError
from objmod.sharding.placement import is_key

VERSION = 1
_VERSION_FIELD = "objmod.version"
_KEYS_FIELD = "objmod.keys"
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
_ALIGNMENT = 64  # JAX's CPU backend adopts a buffer so aligned, and copies any other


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


def write(path: os.PathLike[str], arrays: Mapping[str, Any]) -> None:
    impls = {name: jax.random.key_impl(array) for name, array in arrays.items() if is_key(array)}
    plain = {name: jax.random.key_data(x) if name in impls else x for name, x in arrays.items()}
    plain = jax.device_get(plain)
    # safetensors reads raw memory, so each buffer must be in C order and outlive the call.
    buffers = {name: _packed(np.asarray(x, order="C")) for name, x in plain.items()}
    specs = {
        name: safetensors.TensorSpec(
            dtype="float4_e2m1fn_x2" if plain[name].dtype == _FLOAT4 else buffer.dtype.name,
            shape=buffer.shape,
            data_ptr=buffer.ctypes.data,
            data_len=buffer.nbytes,
        )
        for name, buffer in buffers.items()
    }
    metadata = {_VERSION_FIELD: str(VERSION), _KEYS_FIELD: json.dumps(impls)}
    safetensors.serialize_file(specs, path, metadata)


def _packed(array: np.ndarray) -> np.ndarray:
    if array.dtype != _FLOAT4:
        return array
    codes = array.view(np.uint8) & 0x0F
    return codes[..., 0::2] | codes[..., 1::2] << 4


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array in an open file, not yet read."""

    file: BinaryIO
    start: int
    size: int  # in bytes
    shape: tuple[int, ...]
    dtype: Any
    key_impl: str | None = None

    def read(self) -> Any:
        """A NumPy array or, for typed keys, a JAX array."""
        # Not a memory map, through which a later change to the file would reach the model.
        spare = np.empty(self.size + _ALIGNMENT, np.uint8)
        raw = spare[-spare.ctypes.data % _ALIGNMENT :][: self.size]
        self.file.seek(self.start)
        if self.file.readinto(raw) != self.size:  # pyright: ignore[reportAttributeAccessIssue]
            raise _damaged(self.file, "it was cut while being read")
        if self.key_impl is not None:
            data = raw.view(np.uint32).reshape(_key_data_shape(self.shape, self.dtype))
            return jax.random.wrap_key_data(jnp.asarray(data), impl=self.key_impl)
        if self.dtype == _FLOAT4:
            raw = np.stack([raw & 0x0F, raw >> 4], axis=-1)
        return raw.view(self.dtype).reshape(self.shape)


def entries_of(file: BinaryIO) -> dict[str, StoredArray]:
    """What the header of `file` lists. Raises unless the file is whole and of a known version."""
    try:
        # safetensors checks every size and offset, but cannot read float8 into NumPy.
        with safetensors.safe_open(file.name, framework="np", backend="pread"):
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        metadata = header.pop(_METADATA, None) or {}
        _check_version(file, metadata.get(_VERSION_FIELD, "1"))
        impls = dict(json.loads(metadata.get(_KEYS_FIELD, "{}")))
        return {
            name: _entry(file, 8 + length, name, header[name], impls.get(name)) for name in header
        }
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise _damaged(file, str(error)) from None


def _check_version(file: BinaryIO, version: str) -> None:
    if version not in map(str, range(1, VERSION + 1)):
        raise CheckpointError(
            f"{file.name} has format version {version!r}, and this objmod reads up to {VERSION}.\n"
            "Upgrade objmod to load it. Nothing was changed."
        )


def _entry(file: BinaryIO, offset: int, name: str, info: Any, impl: str | None) -> StoredArray:
    (begin, end), shape = info["data_offsets"], tuple(info["shape"])
    if info["dtype"] not in _DTYPES:
        raise CheckpointError(
            f"{file.name} holds {name} as {info['dtype']}, which objmod cannot read.\n"
            "Write the file again with another dtype. Nothing was changed."
        )
    if impl is None:
        return StoredArray(file, offset + begin, end - begin, shape, _DTYPES[info["dtype"]])
    dtype = jax.random.key_dtype(impl)
    if info["dtype"] != "U32" or shape != _key_data_shape(shape[:-1], dtype):
        raise ValueError(f"{name} is not the data of {impl} keys")
    return StoredArray(file, offset + begin, end - begin, shape[:-1], dtype, impl)


def _key_data_shape(shape: tuple[int, ...], dtype: Any) -> tuple[int, ...]:
    return *shape, dtype.itemsize // 4


def _damaged(file: BinaryIO, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{file.name} is cut, damaged or not a safetensors file ({reason}).\n"
        "Load another copy, or an earlier checkpoint. Nothing was changed."
    )
