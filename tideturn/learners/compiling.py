"""How kernels are compiled and cached."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
import xxhash
from numba.core.caching import FunctionCache, UserProvidedCacheLocator

Function = TypeVar("Function", bound=Callable[..., Any])

_SOURCE_ROOT = Path(__file__).parents[2]
_OWN_IMPORT = re.compile(r"^from (tideturn[\w.]*) import", re.MULTILINE)
_CHECKS_TYPES = os.environ.get("TIDETURN_CHECK_KERNELS") == "1" or bool(numba.config.BOUNDSCHECK)


def kernel(function: Function) -> Function:
    """Compile a function that allocates no array.

    Without Numba's runtime, passing arrays around costs no atomic reference counting, which
    would otherwise take longer than a row's arithmetic.
    """
    return _compile(function)


def inline_kernel(function: Function) -> Function:
    """A `kernel` that is merged into its callers, for per-row steps that take many arrays."""
    return _compile(function, forceinline=True)


def inner_kernel(function: Function) -> Function:
    """A `kernel` that Python must never call.

    It has no code to unpack Python's arguments, which for a large tuple of arrays is most of what there is to compile.
    """
    return _compile(function, no_cpython_wrapper=True)


def vector_kernel(function: Function) -> Function:
    """An `inline_kernel` whose sums may be reordered so that they vectorise. NaN is still honoured."""
    return _compile(function, forceinline=True, fastmath={"reassoc", "contract"})


def entry_kernel(function: Function) -> Function:
    """A `kernel` that only Python calls, always with the same types and with arrays in C order.

    Types are worked out on the first call alone, since doing so takes longer than learning a row. An array of another
    type or order is then misread without an error. TIDETURN_CHECK_KERNELS=1 or NUMBA_BOUNDSCHECK=1 checks every call.
    """
    if numba.config.DISABLE_JIT:
        return function
    dispatcher: Any = kernel(function)
    compiled: Any = None

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            types = tuple(map(numba.typeof, arguments))
            native = dispatcher.compile(types)
            compiled = _checked(native, function, types) if _CHECKS_TYPES else native
        return compiled(*arguments)

    return cast(Function, call)


def _checked(native: Callable[..., Any], function: Callable[..., Any], types: tuple[Any, ...]) -> Callable[..., Any]:
    names = list(inspect.signature(function).parameters)

    def call(*arguments: Any) -> Any:
        for name, expected, given in zip(names, types, map(numba.typeof, arguments), strict=True):
            if given != expected:
                raise TypeError(
                    f"The kernel {function.__module__}.{function.__name__} was compiled for {expected} as `{name}`, "
                    f"but is now given {given}"
                )
        return native(*arguments)

    return call


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Before it loads anything, Numba imports all that it can compile, and SciPy. Code with no runtime needs none."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # The cache is read-only or full, so the next run compiles this kernel again.
            super().save_overload(sig, data)


class CacheFolder(UserProvidedCacheLocator):  # type: ignore[misc]
    """Numba's own locator passes over a folder that it cannot write to, such as one in a container's image."""

    def ensure_cache_path(self) -> None:
        Path(self.get_cache_path()).mkdir(parents=True, exist_ok=True)


def _compile(function: Function, **options: Any) -> Function:
    # Numba's cache notices edits to a kernel's own file but not to the kernels that it calls, so
    # the cache folder is named after both. Being the user's, it also suits a read-only install.
    configured, locators = numba.config.CACHE_DIR, numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.CacheFolder"
    base = Path(configured) if configured else platformdirs.user_cache_path("tideturn") / "kernels"
    numba.config.CACHE_DIR = str(base / (_fingerprint(function.__module__) + _variant()))
    try:
        options = {"fastmath": False} | options  # Unless stated, fastmath is inherited from the caller.
        dispatcher = numba.njit(error_model="numpy", nogil=True, no_cfunc_wrapper=True, _nrt=False, **options)(function)
        with suppress(RuntimeError):  # There is nowhere to write, so each run compiles anew.
            dispatcher._cache = _QuickCache(function)
        return cast(Function, dispatcher)
    finally:
        numba.config.CACHE_DIR, numba.config.CACHE_LOCATOR_CLASSES = configured, locators


def _variant() -> str:
    """Numba's cache does not tell code with bounds checks, or with less optimisation, from the usual code."""
    level = os.environ.get("NUMBA_OPT")
    return ("-boundscheck" if numba.config.BOUNDSCHECK else "") + (f"-opt{level}" if level else "")


@functools.cache
def _fingerprint(module: str) -> str:
    path = _SOURCE_ROOT.joinpath(*module.split(".")).with_suffix(".py")
    source = path.read_text(encoding="utf-8") if path.exists() else ""
    imported = "".join(map(_fingerprint, _OWN_IMPORT.findall(source)))
    return xxhash.xxh3_64_hexdigest((source + imported).encode())
