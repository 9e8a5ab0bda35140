"""Where a replay's messages, notes and model go."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO, Any

from tideturn.backtesting.history import Thinned
from tideturn.cli.display.console import err, printable
from tideturn.errors import TideturnError
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.messages import encode_lines
from tideturn.pipeline.state import write_model_file
from tideturn.stages.messages import Rejection

_REJECTIONS_SHOWN = 5
_CHANGES_SHOWN, _CHANGES_DRAWN = 10, 60


@dataclass
class Outputs:
    predictions: Path | None = None
    changes: Path | None = None
    save: Path | None = None
    report: Path | None = None

    def check(self, sources: list[Path | None], load: Path | None) -> None:
        """Fail before the work rather than after it."""
        paths = [path.resolve() for path in astuple(self) if path]
        if len(set(paths)) < len(paths) or any(source and source.resolve() in paths for source in sources):
            raise TideturnError("the input, --predictions, --changes, --save and --report must be different files")
        if load and load.resolve() in paths and not (self.save and self.save.resolve() == load.resolve()):
            raise TideturnError("only --save may write over the model that --load names")
        for path in paths:
            if not path.parent.is_dir() or path.is_dir():
                raise TideturnError(f"cannot write {path}: it is a folder, or its folder does not exist")


class Results(ExitStack):
    def __init__(self, outputs: Outputs) -> None:
        super().__init__()
        self.outputs = outputs
        self.first_changes: list[dict[str, Any]] = []
        self.changes = Thinned[dict[str, Any]](_CHANGES_DRAWN)
        self._files: dict[Path, IO[bytes]] = {}
        self._n_rejected = 0

    def add_predictions(self, messages: list[Any]) -> None:
        self._write(self.outputs.predictions, encode_lines(messages))

    def add_changes(self, changes: list[dict[str, Any]]) -> None:
        self._write(self.outputs.changes, encode_lines(changes))
        for change in changes:
            self.changes.add(change)
            if len(self.first_changes) < _CHANGES_SHOWN:
                self.first_changes.append(change)

    def add_rejections(self, what: str, rejections: Iterable[Rejection], first_offset: int) -> None:
        for rejection in rejections:
            self._n_rejected += 1
            if self._n_rejected <= _REJECTIONS_SHOWN:
                err.print(f"{what} {rejection.offset - first_offset} is set aside: {printable(rejection.fault)}")

    def finish(self, pipeline: Pipeline, warnings: list[str]) -> None:
        for warning in warnings:
            err.print(f"Warning: {printable(warning)}")
        if self.outputs.save:
            write_model_file(pipeline.whole_state(), self.outputs.save)

    def _write(self, path: Path | None, lines: bytes) -> None:
        if path:
            if path not in self._files:  # Opened late, so that a wrong input leaves earlier results as they were.
                self._files[path] = self.enter_context(path.open("wb"))
            self._files[path].write(lines)
