"""Features compose: the matrix's combinations in one worker, with freezing, a rollback, bundles and a kill."""

import asyncio
import datetime
import functools
import json

import pandas as pd
import pyarrow as pa
import pytest

from tests.broker.site import wait_for
from tests.matrix import CASES as ALL_CASES
from tests.matrix import COMMANDS, MARKERS, ROWS_PER_PHASE, assert_as_expected
from tideturn.agents.admin.commands import roll_back, set_frozen
from tideturn.config import load_config
from tideturn.formats.bundles import arrow_message

# Each feature alone has a test of its own on a broker, and every further pipeline slows all the others in the worker.
CASES = [case for case in ALL_CASES if sum(case[1:]) > (case.task != "clustering")]


def as_sent(records, phase):
    """One phase comes as a JSON bundle, and one as Arrow."""
    if phase == 1:
        return [json.dumps(records).encode()]
    frame = pd.DataFrame(records)
    texts = frame.astype(dict.fromkeys(frame.select_dtypes([object, "str"]), str))
    return [arrow_message(pa.Table.from_pandas(texts, preserve_index=False))] if phase == 5 else records


def answers_in(message):
    if not message.startswith((b"{", b"[")):
        rows = pa.ipc.open_stream(message).read_all().to_pylist()
        chances = [{k.partition(".")[2]: p for k, p in row.items() if k.startswith("probabilities.")} for row in rows]
        return [row | {"probabilities": each} for row, each in zip(rows, chances, strict=True)]
    return found if type(found := json.loads(message)) is list else [found]


def has_learned(phase, case, commit):
    """The first phase's rows were predicted before any label had come, and are not scored."""
    n_scored = sum(each["label"] not in MARKERS for _, labels in case.phases()[1 : phase + 1] for each in labels)
    has_had_lessons = commit["cuts"] or commit["lessons_from"]
    return not case.is_late or (has_had_lessons and commit["progress"].get("scored", 0) == n_scored)


@pytest.mark.timeout(900)
def test_every_combination_gives_the_oracles_answers(site):
    site.pipelines.clear()
    names = {case: f"{site.name}-{case}" for case in CASES}
    for case, name in names.items():
        late = {"labels": f"{name}-labels"} if case.is_late else {}
        for topic in (name, *late.values()):
            site.create_input(1, topic)
        site.add_pipeline(name, 1, input=name, history_interval=0.1, **case.options, **late)
    configs, worker = load_config(site.config), site.start()

    def wait_until(is_done):
        for case, name in names.items():
            wait_for(lambda: is_done(case, site.last_commit(name=name)) or worker.poll(), 400)  # noqa: B023

    async def on_all(command, *arguments):
        await asyncio.gather(*(command(config, *arguments) for config in configs.values()))

    for phase in range(len(CASES[0].phases())):
        for case, name in names.items():
            site.send(as_sent(case.phases()[phase][0], phase), topic=name)
        n_rows = ROWS_PER_PHASE * (phase + 1)
        wait_until(lambda _, commit: commit.get("progress", {}).get("rows") == n_rows)  # noqa: B023
        for case in (case for case in CASES if case.is_late):
            site.send(as_sent(case.phases()[phase][1], phase), topic=f"{names[case]}-labels")
        wait_until(functools.partial(has_learned, phase))
        if phase == 3:
            worker.crash()
        if (command := COMMANDS.get(phase)) == "keep":
            wait_until(lambda _, commit: not commit["rows"] and not commit["cuts"])
            moment = datetime.datetime.now().astimezone().isoformat()
        elif command == "rollback":
            asyncio.run(on_all(roll_back, moment))
        elif command:
            asyncio.run(on_all(set_frozen, command == "freeze"))
        if phase == 3:
            worker = site.start("second disk")
    for case, name in names.items():
        messages = [answer for message in site.read(f"{name}.predictions") for answer in answers_in(message.value())]
        assert_as_expected(case, messages, COMMANDS)
    assert not any("other predictions" in worker.log for worker in site.workers)
