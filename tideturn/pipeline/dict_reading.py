"""A kernel that walks one dict through CPython's own API, in a fifth of the time that a comprehension takes.

It has no rules of its own: two Python mappings say where a key goes and what a value's cell is.
Objects are passed as their addresses.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tideturn.learners.base import Floats, Ints
from tideturn.learners.compiling import inline_kernel, row_kernel
from tideturn.pipeline.input.cells import CellMakers

IGNORED, UNKNOWN = -1, -2  # Places. An unknown field is one that has had no value yet.

_OBJECT = types.intp
_HEADER_BYTES = object.__basicsize__  # An object's header ends with its type, and a float's value follows it.
_next_item = types.ExternalFunction("PyDict_Next", types.intc(_OBJECT, *[types.CPointer(types.intp)] * 3))
_stored_item = types.ExternalFunction("PyDict_GetItemWithError", _OBJECT(_OBJECT, _OBJECT))
_call = types.ExternalFunction("PyObject_CallOneArg", _OBJECT(_OBJECT, _OBJECT))
_as_float = types.ExternalFunction("PyFloat_AsDouble", types.float64(_OBJECT))
_as_int = types.ExternalFunction("PyLong_AsSsize_t", types.intp(_OBJECT))
_release = types.ExternalFunction("Py_DecRef", types.void(_OBJECT))
_raised = types.ExternalFunction("PyErr_Occurred", _OBJECT())
_raised_a = types.ExternalFunction("PyErr_ExceptionMatches", types.intc(_OBJECT))
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())

_PLACES, _MAKERS, _DICT, _FLOAT, _NONE, _EXCEPTION = range(6)


class DictReader:
    """`cells` has one for each place, and then the label's."""

    def __init__(self, places: dict[Any, int], makers: CellMakers, n_places: int) -> None:
        self.cells, self._objects = np.empty(n_places + 1), (places, makers, dict, float, None, Exception)
        self._addresses = np.array(list(map(id, self._objects)))

    def read(self, record: Any, label: Any) -> bool:
        """False for all but a dict whose keys, and types of value, the mappings already hold."""
        return _read(self.cells, self._addresses, id(record), id(label))


@intrinsic  # type: ignore[untyped-decorator]
def _new_slot(_: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once_value(builder, context.get_constant(types.intp, 0))

    return types.CPointer(types.intp)(), generate


@intrinsic  # type: ignore[untyped-decorator]
def _load(_: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], context.get_value_type(signature.return_type).as_pointer()))

    return types.unliteral(like)(address, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def _raise_if(_: Any, condition: Any) -> Any:
    """The exception that is set."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        with cgutils.if_unlikely(builder, arguments[0]):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.void(types.boolean), generate


@inline_kernel
def _type_of(value: int) -> int:
    return int(_load(value + _HEADER_BYTES - 8, 0))


@inline_kernel
def _is_missing(value: int, objects: Ints) -> bool:
    is_float = _type_of(value) == objects[_FLOAT]
    return bool(np.isnan(_load(value + _HEADER_BYTES, 0.0)) if is_float else value == objects[_NONE])


@inline_kernel
def _fill(cells: Floats, place: int, value: int, objects: Ints) -> bool:
    if _type_of(value) == objects[_FLOAT]:
        cells[place] = _load(value + _HEADER_BYTES, 0.0)
    elif value != objects[_NONE]:
        maker = _stored_item(objects[_MAKERS], _type_of(value))
        made = _call(maker, value) if maker else 0
        if not made:
            return False
        cells[place] = _as_float(made)
        _release(made)
    return True


@inline_kernel
def _read_items(cells: Floats, objects: Ints, record: int) -> bool:
    position, key, value = _new_slot(), _new_slot(), _new_slot()
    while _next_item(record, position, key, value):
        found = _stored_item(objects[_PLACES], key[0])
        if not found:
            return False
        place = _as_int(found)
        if place == UNKNOWN and not _is_missing(value[0], objects):
            return False
        if place >= 0 and not _fill(cells, place, value[0], objects):
            return False
    return True


@row_kernel(usual=True, nogil=False)
def _read(cells: Floats, objects: Ints, record: int, label: int) -> bool:
    for place in range(len(cells)):
        cells[place] = np.nan
    is_dict = _type_of(record) == objects[_DICT]  # A subclass may have items other than those that it stores.
    if is_dict and _read_items(cells, objects, record) and _fill(cells, len(cells) - 1, label, objects):
        return True
    if _raised():  # The full reader will say what is wrong. Only the like of Ctrl-C must get out now.
        _raise_if(not _raised_a(objects[_EXCEPTION]))
        _clear_error()
    return False
