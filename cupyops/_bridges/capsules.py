"""Reads a DLPack capsule without consuming it. The structs are those of dlpack.h."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from cupyops._arrays import Array, dense

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since those of ctypes.pythonapi are shared with every other library.
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Header(NamedTuple):
    layout: Array
    read_only: bool


def address(capsule: Any) -> int:
    """Of the first element; valid while the capsule lives."""
    tensor, _ = _open(capsule)
    return (tensor.data or 0) + tensor.byte_offset


def header(capsule: Any) -> Header:
    tensor, flags = _open(capsule)
    kind = _KINDS.get(tensor.code, f"DLPack type {tensor.code} of width ")
    dtype = "bool" if tensor.code == _BOOL else f"{kind}{tensor.bits}"
    layout = dense(
        [tensor.shape[axis] for axis in range(tensor.ndim)],
        dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}",
    )
    if tensor.strides:
        # CuPy divides a negative byte stride as if it were unsigned; multiplying wraps it back.
        size = max(tensor.bits // 8, 1)
        strides = (c_int64(tensor.strides[axis] * size).value // size for axis in range(tensor.ndim))
        layout = layout._replace(strides=tuple(strides))
    return Header(layout, bool(flags & _READ_ONLY))


def _open(capsule: Any) -> tuple[_Tensor, int]:
    name = _name(capsule)
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(_contents(capsule, name))
        return versioned.tensor, versioned.flags
    return _Tensor.from_address(_contents(capsule, b"dltensor")), 0
