"""Write files so that a reader sees the old content or the new, never a part."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from archdsl.diagnostics import UsageError

_SCRATCH = ".archdsl-"
_MOST_LINKS = 40


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` if the block succeeds."""
    try:
        if (descriptor := open_descriptor(path)) is not None:
            # Opening it again by name would empty a file that the shell opened with >>.
            with tempfile.TemporaryDirectory() as folder:
                scratch = Path(folder, path.name)
                yield scratch
                with (
                    scratch.open("rb") as source,
                    open(descriptor, "wb", closefd=False) as stream,
                ):
                    shutil.copyfileobj(source, stream)
        elif path.exists() and not path.is_file() and not path.is_dir():
            # A device or a named pipe must not be replaced.
            yield path
        else:
            real = path.resolve()
            real.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(
                prefix=_SCRATCH, dir=real.parent
            ) as folder:
                scratch = Path(folder, real.name)
                yield scratch
                if real.exists():
                    shutil.copymode(real, scratch)
                scratch.replace(real)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def leftovers(folder: Path) -> list[Path]:
    """The scratch folders of writes to `folder` that were killed before they ended."""
    return list(folder.glob(f"{_SCRATCH}*"))


def open_descriptor(path: Path) -> int | None:
    """The open file that a path such as /dev/stdout or /dev/fd/3 stands for, through any links."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    raise OSError("its links lead in a circle")
