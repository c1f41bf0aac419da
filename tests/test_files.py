"""Writes that lose nothing."""

import os
from pathlib import Path

import pytest

from archdsl import UsageError, files

pytestmark = pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs /dev/fd")


@pytest.mark.parametrize("mode", ["ab", "wb"])
@pytest.mark.parametrize("linked", [False, True])
def test_an_open_file_is_written_where_it_stands(tmp_path, mode, linked):
    with (tmp_path / "log").open(mode, buffering=0) as log:
        path = Path(f"/dev/fd/{log.fileno()}")
        if linked:
            (tmp_path / "link").symlink_to(path)
            path = tmp_path / "link"
        log.write(b"before ")
        files.write_text(path, "ours")
        log.write(b" after")
    assert (tmp_path / "log").read_text() == "before ours after"


def test_standard_output_is_appended_to(capfd):
    os.write(1, b"before ")
    files.write_text(Path("/dev/stdout"), "ours")
    assert capfd.readouterr().out == "before ours"


def test_a_link_to_itself_is_an_error(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UsageError, match="circle"):
        files.write_text(tmp_path / "loop", "")
