"""The compiled modules, and the structs and constants of their records.h files as NumPy types."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import round_up

if TYPE_CHECKING:
    from skshap_gpu._machine._cpu import CpuModule
    from skshap_gpu._machine._host import HostModule

_OVERRIDE = "SKSHAP_GPU_INSTRUCTION_SET"

_NUMBERS = {
    **{"float": "f4", "double": "f8", "int": "i4", "long long": "i8"},
    **{"Byte": "u1", "Short": "u2", "Word": "u4", "Size": "u8", "*": "u8"},
}
_STRUCT = re.compile(r"^struct (?:alignas\((\d+)\) )?(\w+) \{(.*?)^\};", re.M | re.S)
_DECLARATION = re.compile(r"(?:const )?(long long|\w+)(\*?) (.+)", re.S)
_MEMBER = re.compile(r"(\w+)(?:\[(\w+)\])?")

AddressOf = Callable[[NDArray[Any]], int]


def cpu_module() -> CpuModule:
    """Returns csrc/cpu/module.cpp, as built for the instruction set in use."""
    return _cpu_module_for(os.environ.get(_OVERRIDE))


@cache
def _cpu_module_for(override: str | None) -> CpuModule:
    module: CpuModule = load(f"._cpu_{_instruction_set_for(override)}")
    module.use_helpers(host_module().helpers_address())
    return module


def host_module() -> HostModule:
    """Returns csrc/host/module.cpp, as built."""
    return load("._host")


@cache
def instruction_sets() -> tuple[str, ...]:
    """Returns the instruction sets that were built and that this processor has, best first."""
    scalar: CpuModule = load("._cpu_scalar")
    optional = scalar.wide_instruction_sets()
    return tuple(
        name
        for name in ("avx512", "avx2", "simd128", "scalar")
        if optional.get(name, True) and importlib.util.find_spec(f"{__package__}._cpu_{name}")
    )


def instruction_set() -> str:
    """Returns the instruction set that the environment asks for, or else the best one."""
    return _instruction_set_for(os.environ.get(_OVERRIDE))


def _instruction_set_for(override: str | None) -> str:
    name = override or instruction_sets()[0]
    if name not in instruction_sets():
        raise ValueError(
            f"{_OVERRIDE} is {name!r}, but this machine runs {', '.join(instruction_sets())}. "
            "Set it to one of those, or unset it."
        )
    return name


@cache
def load(name: str) -> Any:
    """Imports a module that exists only once the package has been built and installed."""
    try:
        return importlib.import_module(name, __package__)
    except ModuleNotFoundError as error:
        raise ImportError(
            "The native code of skshap_gpu is missing. If Python is importing the package from a "
            "source checkout, run `pip install -e .` there or start Python elsewhere."
        ) from error


@cache
def source_files() -> dict[str, str]:
    """Returns the text of each header and CUDA file, by its path in csrc."""

    def read(folder: Traversable, prefix: str) -> Iterator[tuple[str, str]]:
        for entry in folder.iterdir():
            if entry.is_dir():
                yield from read(entry, f"{prefix}{entry.name}/")
            elif entry.name.endswith((".h", ".cu")):
                yield prefix + entry.name, entry.read_text(encoding="utf-8")

    return dict(sorted(read(files(load("..csrc")), "")))


@cache
def _text() -> str:
    """Returns the text of every records.h, without comments and member functions."""
    text = "".join(text for name, text in source_files().items() if name.endswith("records.h"))
    return re.sub(r"//.*|  INLINE .*", "", text)


@cache
def _structs() -> dict[str, tuple[int, str]]:
    """Returns each struct's declared alignment and its body, by its name."""
    return {name: (int(least or 1), body) for least, name, body in _STRUCT.findall(_text())}


@cache
def constant(name: str) -> int:
    """Returns an integer or an enumerator that a records.h defines."""
    return int(_literal(name), 0)


def float_constant(name: str) -> float:
    return float(_literal(name))


def constant_list(name: str) -> tuple[int, ...]:
    """Returns the integers that a macro of a records.h lists."""
    (numbers,) = re.findall(rf"^#define {name} (.+)", _text(), re.M)
    return tuple(map(int, numbers.split(",")))


def _literal(name: str) -> str:
    (literal,) = re.findall(rf"\b{name} = ([\w.+-]+)\s*[,;}}]", _text())
    return literal


@cache
def record(name: str, width: int = 1) -> np.dtype[np.void]:
    """Returns the NumPy type of a struct, padded as C pads it. ``width`` is the struct's template
    argument, if it takes one."""
    names, formats, offsets, size = [], [], [], 0
    for member, kind, count in _members(name, width):
        dtype = record(kind) if kind in _structs() else _scalar(kind)
        names.append(member)
        formats.append(dtype if count is None else (dtype, (count,)))
        offsets.append(round_up(size, _alignment(kind)))
        size = offsets[-1] + dtype.itemsize * (count or 1)
    size = round_up(size, _alignment(name))
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


def _members(name: str, width: int = 1) -> Iterator[tuple[str, str, int | None]]:
    """Yields each member's name, its type or "*" for a pointer, and its length if it is an
    array."""
    for declaration in _structs()[name][1].split(";")[:-1]:
        ((kind, pointer, members),) = _DECLARATION.findall(declaration.strip())
        for member, length in _MEMBER.findall(members):
            if not length or length.isdecimal():
                yield member, pointer or kind, int(length) if length else None
            else:
                yield member, pointer or kind, width if length == "Width" else constant(length)


def _scalar(kind: str) -> np.dtype[Any]:
    if kind not in _NUMBERS:
        raise TypeError(f"A records.h uses the type {kind}, whose size is not known here.")
    return np.dtype(_NUMBERS[kind])


def _alignment(kind: str) -> int:
    if kind not in _structs():
        return _scalar(kind).itemsize
    return max(_structs()[kind][0], *(_alignment(member[1]) for member in _members(kind)))


def host_address(array: NDArray[Any]) -> int:
    return host_module().address_of(array)  # ten times as fast as array.ctypes.data


class Packed(bytes):
    """The bytes of a struct for native code, which keep alive the arrays that they point to."""

    pointed_to: object

    def __reduce__(self) -> NoReturn:
        raise TypeError("A copy of a struct would point to the original's arrays.")


class Struct:
    """The base of dataclasses that mirror the C++ struct of the same name, member by member.

    An attribute that is an array stands for a pointer to its first element, and None for zeros.
    """

    def pack(self, address_of: AddressOf = host_address) -> NDArray[np.void]:
        """Returns the C++ struct as an array of one record. ``address_of`` gives its pointers."""
        packed = np.zeros(1, record(type(self).__name__))
        packed[0] = self._members(address_of)
        return packed

    def _members(self, address_of: AddressOf) -> tuple[Any, ...]:
        def member(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return address_of(value)
            return value._members(address_of) if isinstance(value, Struct) else value or 0

        return tuple(member(value) for _, value in self._values())

    def on_host(self) -> Packed:
        packed = Packed(self.pack().tobytes())
        # A reference to self would make a cycle wherever self caches the packed bytes.
        packed.pointed_to = list(self.arrays())
        return packed

    def arrays(self) -> Iterator[NDArray[Any]]:
        for _, value in self._values():
            if isinstance(value, Struct):
                yield from value.arrays()
            elif isinstance(value, np.ndarray):
                yield value

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays())

    def _values(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in record(type(self).__name__).names or ())
