"""Reads pickles of NumPy arrays and plain containers, and runs nothing that they name.

Even NumPy's own classes are kept from the pickle, since a forged dtype lets `ndarray` take bytes
for pointers. The pickle only records its calls, and the arrays are built from that record.
"""

import io
import math
import pickle
import pickletools
import re
from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from loopdt.data.readers.limits import Budget, check_depth, estimate_array_bytes
from loopdt.specs.errors import InputError


class _Call:
    """A call to NumPy that has not been made."""

    __slots__ = ("arguments", "name", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...]) -> None:
        self.name, self.arguments = name, arguments
        self.state: Any = ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


_NUMPY = re.compile(r"numpy(\._?core\.(multiarray|numeric))?")
_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "scalar", "dtype", "ndarray")
_PLAIN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda pairs=(): dict(pairs),
    "collections.defaultdict": lambda factory=None: {},
    "collections.deque": lambda items=(), limit=None: list(items),
    "builtins.list": lambda: [],
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),  # bytes, before protocol 3
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, copies: Budget) -> None:
        super().__init__(stream, encoding="latin-1")
        self._copies = copies

    def _call_plain(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if arguments and isinstance(arguments[0], Sized):
            self._copies.spend(len(arguments[0]) * (1 if isinstance(arguments[0], str) else 8))
        return function(*arguments)

    def find_class(self, module: str, name: str) -> Any:
        # A new function each time, because a pickle can set the attributes of what it is given.
        if _NUMPY.fullmatch(module) and name in _NUMPY_NAMES:
            return lambda *arguments: _Call(name, arguments)
        if plain := _PLAIN.get(f"{module}.{name}"):
            return lambda *arguments: self._call_plain(plain, arguments)
        raise InputError(
            f"Its pickle needs {f'{module}.{name}'[:80]!r}. Only lists, dicts and NumPy arrays are "
            "read, because anything else can run code. Save it again as those."
        )


def load(data: bytes) -> Any:
    """Arrays of objects come back as lists."""
    stream = io.BytesIO(data)
    # The unpickler allocates whatever a length or a memo index claims. This checks them first.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > count + 1:
            raise ValueError("a memo index is out of range")
    if stream.read(1):
        raise InputError("It holds several pickles in a row. Save them as one list.")
    stream.seek(0)
    # A few bytes can refer to a large object again, to copy it or to put it in another position.
    tree = _Unpickler(stream, copies=Budget(len(data))).load()
    value, size = _build(tree, 0, {}, copies=Budget(len(data)))
    Budget(len(data)).spend(size)
    return value


def _build(
    node: Any, depth: int, built: dict[int, tuple[Any, int]], copies: Budget
) -> tuple[Any, int]:
    """`node` with its arrays made, and its size in bytes if nothing in it were shared."""
    if not isinstance(node, _Call | dict | list | tuple):
        return node, len(node) if isinstance(node, str | bytes) else 8
    if id(node) in built:
        return built[id(node)]
    check_depth(depth)
    value = _make(node) if isinstance(node, _Call) else node
    if isinstance(value, np.ndarray | np.generic):
        size = estimate_array_bytes(value.shape, value.itemsize)
        copies.spend(value.nbytes)
    else:
        copies.spend(8 * len(value))
        items = value.values() if isinstance(value, dict) else value
        pairs = [_build(item, depth + 1, built, copies) for item in items]
        items, size = [item for item, _ in pairs], 8 + sum(size for _, size in pairs)
        if isinstance(value, dict):
            value = dict(zip(value, items, strict=True))
        elif isinstance(node, _Call) and len(shape := node.state[-4]) != 1:
            value = _reshape(items, shape)
        else:
            value = items
    built[id(node)] = value, size
    return value, size


def _make(call: _Call) -> Any:
    """An array or a scalar from its bytes, or the flat items of an array of objects."""
    order: Any
    if call.name == "_reconstruct":
        shape, kind, fortran, data = call.state[-4:]
        order = "F" if fortran else "C"
    elif call.name == "_frombuffer":
        data, kind, shape, order, *axes = call.arguments
        if axes and axes[0]:  # NumPy 2.3 stores a transposed array as it lies in memory
            return _make(_Call(call.name, (data, kind, shape, "C"))).transpose(axes[0])
    elif call.name == "scalar":
        (kind, data), shape, order = call.arguments, (), "C"
    else:
        return []
    code = kind.arguments[0]
    if re.fullmatch(r"O\d*", code):
        if len(data) != math.prod(shape) or (fortran and len(shape) > 1):
            raise ValueError("an array of objects does not match its shape")
        return data
    if not re.fullmatch(r"[biufUSMm]\d+", code):
        raise InputError(f"Its pickle has an array of type {code[:20]!r}. Save plain arrays.")
    data = data.encode("latin-1") if isinstance(data, str) else data  # from Python 2
    dtype = np.dtype(code).newbyteorder(kind.state[1])
    array = np.frombuffer(data, dtype).reshape(shape, order=order)
    return array[()] if call.name == "scalar" else array


def _reshape(items: list[Any], shape: tuple[int, ...]) -> Any:
    if not shape:
        return items[0]
    check_depth(len(shape))
    for length in reversed(shape[1:]) if items else ():
        items = [items[first : first + length] for first in range(0, len(items), length)]
    return items
