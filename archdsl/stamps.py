"""Tell a file that `build` wrote and nobody edited, which it may replace, from a user's own work.

Such a file ends with a checksum of all that comes before.
"""

import zlib
from collections.abc import Iterable
from pathlib import Path

from archdsl.diagnostics import UsageError
from archdsl.files import open_descriptor

_CHUNK = 1 << 24


def _comment(checksum: int) -> bytes:
    return b"\n# archdsl checksum: %08x\n" % checksum


def _onnx_property(checksum: int) -> bytes:
    """One more entry of a model's `metadata_props`: protobuf merges a message that is appended."""
    import onnx

    entry = onnx.StringStringEntryProto(key="archdsl checksum", value=f"{checksum:08x}")
    appended: bytes = onnx.ModelProto(metadata_props=[entry]).SerializeToString()
    return appended


def stamped_source(source: str) -> str:
    return source + _comment(zlib.crc32(source.encode())).decode()


def stamp_onnx(path: Path) -> None:
    stamp = _onnx_property(_checksum(path, path.stat().st_size))
    with path.open("ab") as file:
        file.write(stamp)


def _checksum(path: Path, length: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, length, _CHUNK):
            checksum = zlib.crc32(file.read(min(_CHUNK, length - start)), checksum)
    return checksum


def _is_unedited(path: Path, emit: str) -> bool:
    if emit == "onnx":
        length = max(path.stat().st_size - len(_onnx_property(0)), 0)
        with path.open("rb") as file:
            file.seek(length)
            return file.read() == _onnx_property(_checksum(path, length))
    # Git may have changed the line ends.
    text = path.read_text("utf-8", errors="replace")
    return text == stamped_source(text[: -len(_comment(0))])


def require_replaceable(
    path: Path, emit: str, inputs: Iterable[Path], force: bool
) -> None:
    """Raises `UsageError` if writing `path` would lose something. `inputs` are never replaced."""
    try:
        if not path.is_file() or open_descriptor(path) is not None:
            return
        if any(each.exists() and path.samefile(each) for each in inputs):
            raise UsageError(f"the net is built from {path}; write to another file")
        if not (force or path.stat().st_size == 0 or _is_unedited(path, emit)):
            raise UsageError(
                f"{path} has been edited, or was not written by archdsl; "
                "choose another name, or add --force to replace it"
            )
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
