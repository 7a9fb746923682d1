import hashlib
import threading

import numpy as np
import pytest

from enginesmith_shared.system.hashing import BackgroundSha256
from tests.support.servers import wait_until


@pytest.mark.parametrize("sizes", [[], [5], [1 << 20], [3 << 20, 1, 0, 7 << 20, 9], [70_001] * 200])
def test_the_digest_is_hashlibs_however_the_stream_is_cut(sizes):
    random = np.random.default_rng(0)
    chunks, digest = [random.bytes(size) for size in sizes], BackgroundSha256()
    for chunk in chunks:
        digest.update(chunk)
    assert digest.hexdigest() == digest.hexdigest() == hashlib.sha256(b"".join(chunks)).hexdigest()


def test_a_stream_that_is_given_up_leaves_no_thread():
    before, digest = set(threading.enumerate()), BackgroundSha256()
    digest.update(bytes(4 << 20))
    (thread,) = (each for each in set(threading.enumerate()) - before if each.name.startswith("sha256"))
    del digest
    wait_until(lambda: not thread.is_alive(), "the hashing thread to end")
