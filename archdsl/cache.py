"""Folders for what is slow to make and can run code when read: the parser's tables, and kernels.

A folder is filled elsewhere, sealed with a checksum and then moved into place. So whoever
uses one finds it whole, however many processes run at once and whatever befell the disk.
"""

import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

_SEAL = "checksum"


@contextmanager
def sealed(kind: str, *versions: object) -> Iterator[Path | None]:
    """A folder as an earlier block left it, or else an empty one; None if none would be safe.

    `versions` is all that its content depends on.
    """
    root = folder()
    kept = root and root / f"{kind}-{zlib.crc32(repr(versions).encode()):08x}"
    if kept is None or _is_intact(kept):
        yield kept
        return
    try:
        fresh = Path(tempfile.mkdtemp(prefix=".", dir=root))
    except OSError:
        yield None
        return
    try:
        yield fresh
        with suppress(OSError):
            (fresh / _SEAL).write_bytes(_checksum(fresh))
            if not _is_intact(kept):
                shutil.rmtree(kept, ignore_errors=True)
                fresh.rename(kept)
    finally:
        shutil.rmtree(fresh, ignore_errors=True)


def _is_intact(kept: Path) -> bool:
    try:
        return (kept / _SEAL).read_bytes() == _checksum(kept)
    except OSError:
        return False


def _checksum(place: Path) -> bytes:
    checksum = 0
    for path in sorted(place.rglob("*")):
        if path.name != _SEAL and path.is_file():
            checksum = zlib.crc32(path.read_bytes(), checksum)
    return b"%08x" % checksum


def folder() -> Path | None:
    """The cache; None if it cannot be made, or another user could write to it or replace it."""
    try:
        root = user_cache_path("archdsl").resolve()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        # In a sticky folder such as /tmp, others can add entries but not replace ours.
        private = os.name != "posix" or all(
            _only_we_write(place.stat(), sticky_will_do=place != root)
            for place in (root, *root.parents)
        )
    except OSError:
        return None
    return root if private else None


def _only_we_write(status: os.stat_result, sticky_will_do: bool) -> bool:
    if status.st_uid not in (0, os.getuid()):
        return False
    if sticky_will_do and status.st_mode & stat.S_ISVTX:
        return True
    if status.st_mode & stat.S_IWOTH:
        return False
    return not status.st_mode & stat.S_IWGRP or _is_our_own_group(status.st_gid)


def _is_our_own_group(number: int) -> bool:
    """Many systems give each user a group of their own, and let it write to all their folders."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {user}
