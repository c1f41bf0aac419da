"""Running exported models."""

import pytest


def onnx_session(path):
    """Skips the test where ONNX Runtime has no build, as on Python 3.15."""
    return pytest.importorskip("onnxruntime").InferenceSession(path)
