"""Say what a file or an object is, when it is not a PyTorch model or its source."""

from pathlib import Path

from torch import nn

from archdsl.diagnostics import UsageError

_ONLY_PYTORCH = "only PyTorch models can be imported"
_GIVE_SOURCE = "give the Python that defines the model, as in model.py:Net"
_FILES = {
    (".onnx", ".ort"): f"an ONNX model, and {_ONLY_PYTORCH}; {_GIVE_SOURCE}",
    (".h5", ".hdf5", ".keras"): f"a Keras model, and {_ONLY_PYTORCH}",
    (".pb", ".tflite"): f"a TensorFlow model, and {_ONLY_PYTORCH}",
    (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".tar"): (
        f"a checkpoint, which holds weights but no source; {_GIVE_SOURCE}, "
        "and then load the checkpoint into the spec"
    ),
    (".ipynb",): (
        "a notebook; call archdsl.from_module(model, input=…) in it, "
        "or copy the model's classes into a .py file"
    ),
    (".arch",): "a spec already; `archdsl check` reads it",
}
_FRAMEWORKS = {
    "keras": "Keras",
    "tf_keras": "Keras",
    "tensorflow": "TensorFlow",
    "flax": "Flax",
    "haiku": "Haiku",
    "equinox": "Equinox",
    "jax": "JAX",
    "onnx": "ONNX",
}


def refuse_file(path: Path) -> None:
    """A folder may be a TensorFlow SavedModel."""
    saved = path / "saved_model.pb"
    suffix = (saved if saved.is_file() else path).suffix.lower()
    for suffixes, what in _FILES.items():
        if suffix in suffixes:
            raise UsageError(f"{path} is {what}")


def framework_of(module: str) -> str | None:
    return _FRAMEWORKS.get(module.partition(".")[0])


def refuse_framework(found: object, name: str) -> None:
    """Refuses a model of another framework. `found` is a model or its class."""
    kind = found if isinstance(found, type) else type(found)
    for base in kind.__mro__:
        if framework := framework_of(base.__module__):
            raise UsageError(f"{name} is a model of {framework}, and {_ONLY_PYTORCH}")


def require_module(found: object, name: str) -> nn.Module:
    refuse_framework(found, name)
    if not isinstance(found, nn.Module):
        raise UsageError(
            f"only an nn.Module can be imported, not a {type(found).__name__}"
        )
    return found
