"""What commands share in talking to a person. Results go to standard output, all else to standard error."""

import functools
import re
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rich.console import Console

from tideturn.errors import TideturnError

Result = TypeVar("Result")

# Users' text is printed as it is, never read as markup.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(value: object) -> str:
    """A user's value with no control characters, which a terminal would obey."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(value))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def announce_compiling(say: Callable[[str], None] = functools.partial(err.print, style="dim")) -> None:  # noqa: B008
    """Say so, once, if a kernel is not in the cache."""
    from numba.core import event

    class Announcer(event.Listener):  # type: ignore[misc]
        said = False

        def on_start(self, _: Any) -> None:
            if not self.said:
                self.said = True
                say("Compiling the learner. This happens only the first time.")

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", Announcer())


def run_with_kafka(main: Coroutine[Any, Any, Result]) -> Result:
    import uvloop
    from aiokafka.errors import KafkaError

    from tideturn.cli.logs import start_logging

    start_logging()
    try:
        return uvloop.run(main)
    except (KafkaError, TimeoutError) as error:
        raise TideturnError(f"a request to Kafka failed: {error!r}") from None
