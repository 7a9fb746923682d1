import gzip
import io
import itertools

import numpy as np

from enginesmith_shared.formats import gzip_writer


def test_each_pass_has_the_same_bytes_though_the_compressor_varies(monkeypatch):
    deflated, calls = gzip_writer._deflated, itertools.count(1)

    def cut_elsewhere_each_time(chunk):
        cut = next(calls)
        return deflated(chunk[:cut]) + deflated(chunk[cut:])

    monkeypatch.setattr(gzip_writer, "_deflated", cut_elsewhere_each_time)
    weights = np.random.default_rng(0).bytes(200_000)
    content = [b"manifest " * 500, weights, b"", bytes(100_000), b"log " * 900]
    spool = io.BytesIO()
    writer = gzip_writer.GzipWriter(spool)
    abandoned = b"".join(itertools.islice(writer.chunks(content), 3))
    first, second = (b"".join(writer.chunks(content)) for _ in range(2))
    assert first == second and first.startswith(abandoned)
    assert gzip.decompress(first) == b"".join(content)
    assert 0 < len(spool.getvalue()) < len(weights) / 10
