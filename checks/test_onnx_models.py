"""Real models, as PyTorch exports them, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx_models import MODELS, prepare


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_outputs_match_onnx_runtime(milane, tmp_path, name):
    model, inputs = prepare(name)
    milane("run", model, "--inputs", inputs, "--outputs", tmp_path / "out.npz")
    session = onnxruntime.InferenceSession(model)
    ours = np.load(tmp_path / "out.npz")
    theirs = session.run(None, dict(np.load(inputs)))
    for port, wanted in zip(session.get_outputs(), theirs, strict=True):
        assert ours[port.name].shape == wanted.shape
        assert np.linalg.norm(ours[port.name] - wanted) <= 1e-4 * np.linalg.norm(wanted)
