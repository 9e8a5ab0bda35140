"""Seeded fuzzing under a cap on memory: `python -m tests.fuzz records|models TRIALS [SEED]`."""

import io
import json
import random
import resource
import sys
import tempfile
import zipfile
from pathlib import Path

import psutil
import pyarrow as pa

import tideturn
from tests.kit import encoded, messy_stream, model_stage, served
from tideturn.errors import REJECTION_CODES
from tideturn.formats.bundles import arrow_message
from tideturn.pipeline.state import checksum, pack

SPARE_BYTES = 1 << 30
TOKENS = [
    *b'{ } [ ] , : " null true NaN -Infinity 1e999 1e-999 -0 "\\ud800" "\\u0000" "label" "x" \xff \xc3'.split(),
    *(b"9" * 5000, b"[" * 100_000, b'{"a":' * 50_000, b'"' + b"k" * 2000 + b'"', b"[" + b"1," * 100_000 + b"1]"),
    *(b"\xff\xff\xff\x7f", b"\0" * 8, b"\xff" * 8),
]


def cap_memory():
    limit = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def mutated(content, rng, reach=None):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        place, piece = (
            rng.randrange((reach or len(content)) + 1),
            rng.choice([rng.randbytes(1), rng.choice(TOKENS), b""]),
        )
        content[place : place + rng.choice([0, 1, len(piece), rng.randrange(20)])] = piece
    return bytes(content)


def fuzz_records(n_trials, rng):
    """Each message is answered or set aside, and the model can still be saved."""
    rows = [row for row in messy_stream(1, 300) if isinstance(row, dict)]
    table = pa.table({"x": [1.5, None], "colour": pa.array(["c1", "c2"]).dictionary_encode(), "label": ["a", "b"]})
    samples, bundles = encoded(rows), [json.dumps(rows[-3:]).encode(), arrow_message(table)]
    stage = model_stage(learner="vfdt", id="count")
    served(stage, [*samples, *bundles])
    cap_memory()
    n_rejected = 0
    for trial in range(n_trials):
        message = mutated(rng.choice(bundles if trial % 3 == 0 else samples), rng)
        predictions, rejected = served(stage, [message, samples[0]])
        assert json.loads(predictions[-1])["offset"] == 1, message
        assert len(predictions) > 1 or rejected[0].value == message, message
        assert all(rejection.fault.code in REJECTION_CODES for rejection in rejected)
        n_rejected += bool(rejected)
    pack(stage.pipeline.state())
    return n_rejected


def fuzz_models(n_trials, rng):
    """Damage with checksums that agree, so that it reaches the readers of the manifest, the metadata and the arrays."""
    model = tideturn.Classifier("vfdt").partial_fit([[1.0, "a"], [2.0, "b"]] * 20, [0, 1] * 20)
    manifest, segments = pack(model.__getstate__())
    (metadata,) = json.loads(manifest)["facts"]
    cap_memory()
    n_refused = 0
    with tempfile.TemporaryDirectory() as folder:
        for trial in range(n_trials):
            entries = segments | {"manifest.json": mutated(manifest, rng)}
            if trial % 3:
                name = metadata if trial % 3 == 1 else rng.choice(sorted(segments))
                damaged = mutated(segments[name], rng, None if name == metadata else 100)
                listing = manifest.replace(name.encode(), checksum(damaged).encode())
                entries |= {checksum(damaged): damaged, "manifest.json": listing}
            with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
                for name, entry in entries.items():
                    archive.writestr(name, entry)
            Path(folder, "model").write_bytes(content.getvalue())
            try:
                tideturn.load(Path(folder, "model"))
            except tideturn.TideturnError:
                n_refused += 1
    return n_refused


if __name__ == "__main__":
    subject, n_trials, seed = [*sys.argv[1:], 1][:3]
    print({"records": fuzz_records, "models": fuzz_models}[subject](int(n_trials), random.Random(int(seed))))
