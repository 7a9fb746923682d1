"""Running out of memory says nothing of the graph."""

import numpy as np
import onnxruntime
import pytest
import torch

from enginesmith_shared.errors import ExportError
from tests.sparse.harness import prepare_module


@pytest.fixture
def prepare_with_room_for(tmp_path, monkeypatch):
    run = onnxruntime.InferenceSession.run

    def prepare(rows):
        def limited(session, names, feeds, *more):
            if any(array.ndim and len(array) > rows for array in feeds.values()):
                raise RuntimeError("Failed to allocate memory for requested buffer of size 4400000000")
            return run(session, names, feeds, *more)

        monkeypatch.setattr(onnxruntime.InferenceSession, "run", limited)
        frame = np.random.default_rng(0).standard_normal((8, 3), np.float32)
        return prepare_module(tmp_path, torch.nn.Linear(3, 2), [(frame,)], dims=["0:0=1..1000"])

    return prepare


def test_a_probe_is_skipped_and_says_why(prepare_with_room_for):
    assert any("max probe" in each and "ran out of memory" in each for each in prepare_with_room_for(999).skipped)


def test_a_frame_is_refused_and_the_graph_is_not_blamed(prepare_with_room_for):
    with pytest.raises(ExportError, match="a frame cannot be checked: this machine ran out of memory"):
        prepare_with_room_for(7)
