import numpy as np
import pyarrow as pa
import pytest

from tideturn.formats.arrow_sizes import expanded_bytes
from tideturn.formats.bundles import arrow_table


def stream(table, codec):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_the_expanded_size_is_that_of_the_buffers(codec):
    table = pa.table({"x": np.zeros(5000), "word": pa.array(["a" * 30_000, "b"] * 2500).dictionary_encode()})
    assert expanded_bytes(stream(table, codec)) == pytest.approx(table.get_total_buffer_size(), rel=0.02)
    assert expanded_bytes(stream(table, None)) == 0


def test_a_small_message_that_would_expand_past_the_limit_is_refused_unexpanded(monkeypatch):
    assert len(arrow_table(stream(pa.table({"x": np.zeros(10)}), "zstd"), ())) == 10
    message = stream(pa.table({"x": np.zeros(10_000_000)}), "zstd")
    monkeypatch.setattr(pa.ipc, "open_stream", lambda _: pytest.fail("it was expanded"))
    assert len(message) < 100_000 and arrow_table(message, ()) is None
