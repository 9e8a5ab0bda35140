"""Child processes that end with us, even if we are killed."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

# The subshell waits for our end of the pipe to close, and then signals its own process group.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill 0) & exec "$@" </dev/null 3<&-'
_STOP_SECONDS = 30


@contextmanager
def tethered(
    command: Sequence[str | Path], log: Path, environment: dict[str, str] | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    with log.open("ab") as output:
        child = subprocess.Popen(
            ["sh", "-c", _TETHER, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    try:
        yield child
    finally:
        assert child.stdin
        child.stdin.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_STOP_SECONDS)
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()


def last_lines(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-15:])
