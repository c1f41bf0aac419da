"""Read one checkpoint file, whatever it is called, or write one. No file is allowed to run code."""

import codecs
import pickle
import struct
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch
from torch._weights_only_unpickler import get_globals_in_pkl

from archdsl.runtime.weights.errors import WeightsError

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_PICKLES_IN_THE_OLD_FORMAT = 4
_CUT_OFF = "it is cut off or damaged; download or copy it again"
_DAMAGE = (
    EOFError,
    LookupError,
    RuntimeError,
    OSError,
    TypeError,
    ValueError,
    AttributeError,
    AssertionError,
    struct.error,
    safetensors.SafetensorError,
)


def as_safetensors(
    tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]
) -> bytes:
    # Each is copied, because safetensors refuses tensors that share memory.
    copies = {
        name: x.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, x in tensors.items()
    }
    return safetensors.torch.save(copies, metadata)


def read_saved(path: Path) -> Any:
    """What was saved with safetensors or `torch.save`."""
    with path.open("rb") as file:
        head = file.read(512)
        is_pytorchs = head.startswith((_ZIP, _PICKLE))
        # After the length of a safetensors file's header comes the header, in JSON.
        is_safetensors = head[7:9] == b"\0{"
        if not (is_pytorchs or is_safetensors):
            raise unreadable(
                path, head, "it is from neither torch.save nor safetensors"
            )
        if head.startswith(_ZIP) and not zipfile.is_zipfile(file):
            raise unreadable(path, head, _CUT_OFF)
        try:
            if is_safetensors:
                return safetensors.torch.load_file(path)
            return _unpickled(file, is_zip=head.startswith(_ZIP))
        except pickle.UnpicklingError as error:
            if "not in the zipfile format" in str(error):
                raise WeightsError(
                    f"{path} is in the format from before PyTorch 1.6, which PyTorch {torch.__version__} "
                    "cannot read safely; load it with PyTorch 2.14, and save it again"
                ) from error
            raise WeightsError(
                f"{path} holds a whole model or other objects that could run code, or was saved with "
                "another pickle_protocol than PyTorch's; save model.state_dict() instead"
            ) from error
        except _DAMAGE as error:
            # A zip archive that has its end is whole.
            reason = str(error) if head.startswith(_ZIP) else _CUT_OFF
            raise unreadable(path, head, reason) from error


def unreadable(path: Path, head: bytes, otherwise: str) -> WeightsError:
    """Names what a failed download left in the file's place, judging by its first bytes."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if not head:
        reason = "it is empty; download or copy it again"
    elif text.startswith(b"version https://git-lfs"):
        reason = "it is a Git LFS pointer; `git lfs pull` fetches the real file"
    elif text.lower().startswith((b"<!", b"<html", b"<head", b"<?xml")):
        reason = "it is a web page (HTML); download the file itself, not the page that shows it"
    else:
        reason = otherwise
    return WeightsError(f"cannot read {path}: {reason}")


class _Value:
    """Stands in for a value that may be a dict's key."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Container:
    """Stands in for any other object. It keeps the items of a mapping, and forgets all else."""

    def __new__(cls, *arguments: object) -> Any:
        # PyTorch's unpickler sets items only in a dict, an OrderedDict or a Counter, and of
        # these only a Counter can be told to drop its state.
        made: Counter[Any] = Counter()
        vars(made)["__setstate__"] = _Value().__setstate__
        return made


def _stand_in(name: str) -> Callable[..., Any]:
    """Takes the place of a class or function that a pickle names, which is neither imported nor called."""
    if name == "collections.deque":
        return lambda *arguments: []
    return (
        _Value if name.startswith(("numpy.", "pathlib.", "datetime.")) else _Container
    )


def _unpickled(file: BinaryIO, is_zip: bool) -> Any:
    file.seek(0)
    if is_zip:
        names = set(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    else:
        pickles = range(_PICKLES_IN_THE_OLD_FORMAT)
        names = {name for _ in pickles for name in get_globals_in_pkl(file)}
    file.seek(0)
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
        saved = torch.load(file, map_location="cpu", weights_only=True)
    if isinstance(saved, Counter) and not saved:
        raise pickle.UnpicklingError("it is one object, such as a whole model")
    return saved
