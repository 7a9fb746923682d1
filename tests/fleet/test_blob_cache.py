"""The worker's cache of inputs, in a folder that the workers of one machine share."""

import hashlib
import os
import threading

import pytest

from enginesmith_worker.agent.blob_cache import BlobCache


@pytest.mark.parametrize("another_worker_takes_a_blob", [False, True])
def test_the_blobs_used_last_stay_within_the_limit(tmp_path, another_worker_takes_a_blob):
    folder, names = tmp_path / "blobs", []
    folder.mkdir()
    for second in range(3):
        content = bytes([second]) * 100
        names.append(hashlib.sha256(content).hexdigest())
        (folder / names[-1]).write_bytes(content)
        os.utime(folder / names[-1], (second, second))
    if another_worker_takes_a_blob:
        (folder / "taken").symlink_to("nothing")  # listed, and gone when it is looked at
    with BlobCache(folder, 250, connection=None).checked_out(names[0], tmp_path / "input", threading.Event()):
        assert (tmp_path / "input").read_bytes() == bytes(100)
    assert [(folder / name).exists() for name in names] == [True, False, True]
