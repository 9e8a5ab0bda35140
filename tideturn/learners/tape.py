"""The kernel calls that one row makes, recorded once and then played in a single native call.

Passing a row through Python and into each kernel takes ten times as long as learning it. A tape runs the very same
kernels on the same arrays, and stops at the first that does not return its usual result. It holds the arrays'
addresses, so it is good only until Python next has a hand in the model.
"""

import functools
import struct
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from tideturn.learners.compiling import Entry, listener, python_kernel

Result = TypeVar("Result")

_KINDS = {"q": types.int64, "d": types.float64, "?": types.boolean}
_RESULT_WORDS = 4  # At the start of a tape: what the kernel that stopped it returned.


class Tape:
    def __init__(self, calls: list[tuple[Entry, tuple[Any, ...]]]) -> None:
        self._calls, words, layouts = calls, [0] * _RESULT_WORDS, []  # The calls keep the arrays alive.
        for entry, arguments in calls:
            address, layout = _native(entry)
            words += [address, *_words(entry.usual), *_words(arguments)]
            layouts.append(layout)
        self._words = np.array(words, np.int64)
        #: Takes two objects, whose addresses become the first call's last two arguments.
        #: Returns 0, or else the number of the call that stopped it, counted from 1.
        self.play: Callable[[Any, Any], int] = functools.partial(
            _player(" ".join(layouts)), None, self._words.ctypes.data
        )

    def finish(self, stop: int, run: Callable[[], Result]) -> Result:
        """After a stop: `run` what was recorded, leaving out the calls that were played."""
        *results, usual = [entry.usual for entry, _ in self._calls[:stop]]
        found = self._words[:_RESULT_WORDS].tolist()
        results.append(tuple(found[: len(usual)]) if isinstance(usual, tuple) else found[0])
        played = zip(results, self._calls, strict=False)

        def intercept(_: Entry, compiled: Any, arguments: tuple[Any, ...]) -> Any:
            for result, (_, recorded) in played:
                for new, old in zip(arguments, recorded, strict=True):
                    if isinstance(new, np.ndarray) and new.base is None and new is not old:
                        new[...] = old  # A scratch array, made anew by this run.
                return result
            return compiled(*arguments)

        return _intercepting(intercept, run)


def record(run: Callable[[], Result]) -> tuple[Result, Tape | None]:
    """There is no tape if anything needed attention. Whatever else `run` does must have no effect on the model."""
    calls, surprises = [], []

    def intercept(entry: Entry, compiled: Any, arguments: tuple[Any, ...]) -> Any:
        calls.append((entry, arguments))
        result = compiled(*arguments)
        surprises.append(result != entry.usual)
        return result

    result = _intercepting(intercept, run)
    return result, None if any(surprises) else Tape(calls)


def _intercepting(intercept: Any, run: Callable[[], Result]) -> Result:
    token = listener.set(intercept)
    try:
        return run()
    finally:
        listener.reset(token)


def _words(value: Any) -> Iterator[int]:
    """As Numba passes it to a compiled function. An array's first two are its owners, which these kernels ignore."""
    if isinstance(value, np.ndarray):
        yield from (0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides)
    elif isinstance(value, tuple):
        for part in value:
            yield from _words(part)
    elif value is not None:
        yield struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)


def _letters(kind: Any) -> str:
    """The kind of each of `_words`."""
    if isinstance(kind, types.Array):
        return "q" * int(5 + 2 * kind.ndim)
    if isinstance(kind, types.BaseTuple):
        return "".join(map(_letters, kind))
    return "" if kind == types.none else {plain: letter for letter, plain in _KINDS.items()}[types.unliteral(kind)]


@functools.cache
def _native(entry: Entry) -> tuple[int, str]:
    (compiled,) = entry.dispatcher.overloads.values()
    signature = compiled.signature
    layout = f"{_letters(signature.return_type)}:{''.join(map(_letters, signature.args))}"
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name), layout


class _Object(types.Opaque):  # type: ignore[misc]
    """Any Python object, untouched."""

    def __init__(self) -> None:
        super().__init__("object")


register_model(_Object)(models.OpaqueModel)
unbox(_Object)(lambda _, pointer, __: NativeValue(pointer))


@functools.cache
def _player(layout: str) -> Any:
    return _play.compile((types.TypeRef(types.literal(layout)), types.intp, _Object(), _Object()))


@intrinsic  # type: ignore[untyped-decorator]
def _call_in_turn(_: Any, layout: Any, start: Any, one: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        word, convention = ir.IntType(64), context.call_conv
        words, places = builder.inttoptr(arguments[1], word.as_pointer()), count(_RESULT_WORDS)

        def read(letter: str) -> Any:
            value, wanted = builder.load(cgutils.gep(builder, words, next(places))), _KINDS[letter]
            return (builder.trunc if letter == "?" else builder.bitcast)(value, context.get_value_type(wanted))

        for number, step in enumerate(layout.instance_type.literal_value.split(), 1):
            returned, taken = step.split(":")
            result_type = types.Tuple([_KINDS[letter] for letter in returned or "q"])
            argument_types = [_KINDS[letter] for letter in taken]
            callee = builder.inttoptr(read("q"), convention.get_function_type(result_type, argument_types).as_pointer())
            usual, values = list(map(read, returned)), list(map(read, taken))
            if number == 1:
                values[-2:] = (builder.ptrtoint(pointer, word) for pointer in arguments[2:])
            status, result = convention.call_function(builder, callee, result_type, argument_types, values)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            parts = cgutils.unpack_tuple(builder, result)[: len(returned)]
            for part, expected in zip(parts, usual, strict=True):
                with cgutils.if_unlikely(builder, builder.icmp_signed("!=", part, expected)):
                    for place, each in enumerate(parts):
                        builder.store(builder.zext(each, word), cgutils.gep(builder, words, place))
                    convention.return_value(builder, word(number))
        return word(0)

    return types.int64(layout, start, one, other), generate


@python_kernel
def _play(layout: Any, start: int, one: Any, other: Any) -> Any:
    return _call_in_turn(layout, start, one, other)
