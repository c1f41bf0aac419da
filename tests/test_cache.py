"""A cache that is damaged, unusable, shared or used by several processes at once does no harm."""

import os
import subprocess
import sys

import pytest

from archdsl import cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets XDG_CACHE_HOME")

CHECK = "import archdsl; print(archdsl.check('alexnet').params)"
POOL = """if True:
    import torch
    from archdsl.runtime.tuning.cpu import native
    x, plain = torch.randn(1, 16, 4, 4), torch.nn.MaxPool2d(2)
    print(torch.equal(native.MaxPool(plain)(x), plain(x)))
    print(sum(native._max_pool._compiled.stats.cache_hits.values()))"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "archdsl"


def found_or_made(*versions):
    """What was in the folder, which is then filled if it was empty."""
    with cache.sealed("kind", *versions) as folder:
        if folder is None:
            return "no folder"
        if (folder / "content").exists():
            return (folder / "content").read_text()
        (folder / "content").write_text("kept")
        return "made"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_folder_is_kept_for_each_version():
    assert [found_or_made(each) for each in (1, 1, 2, 1)] == [
        "made",
        "kept",
        "made",
        "kept",
    ]


@pytest.mark.parametrize("name", ["content", "checksum"])
@pytest.mark.parametrize(
    "damage", [flip_a_bit, os.remove, lambda path: path.write_bytes(b"")]
)
def test_a_damaged_folder_is_made_again(root, name, damage):
    found_or_made()
    damage(next(root.glob(f"*/{name}")))
    assert [found_or_made(), found_or_made()] == ["made", "kept"]


def test_a_failure_leaves_nothing_behind(root):
    with pytest.raises(KeyboardInterrupt), cache.sealed("kind") as folder:
        (folder / "content").write_text("half")
        raise KeyboardInterrupt
    assert list(root.iterdir()) == []


@pytest.mark.parametrize(
    ("place", "mode", "expected"),
    [
        (".", 0o777, "no folder"),
        (".", 0o1777, "no folder"),
        ("..", 0o777, "no folder"),
        ("..", 0o1777, "kept"),
    ],
)
def test_nothing_is_read_where_another_user_could_have_written(
    root, place, mode, expected
):
    found_or_made()
    (root / place).chmod(mode)
    assert found_or_made() == expected


def test_a_cache_that_cannot_be_written_to_is_done_without(root, python):
    # Permissions would not stop the superuser.
    root.parent.write_text("a file in the folder's place")
    assert python("-c", f"{CHECK}\n{POOL}").split() == ["62378344", "True", "0"]


def test_processes_that_start_together_leave_one_sound_cache(root, python):
    started = [
        subprocess.Popen([sys.executable, "-c", CHECK], stdout=subprocess.PIPE)
        for _ in range(6)
    ]
    assert {each.communicate()[0] for each in started} == {b"62378344\n"}
    (folder,) = root.iterdir()
    flip_a_bit(folder / "tables.pickle")
    assert python("-c", CHECK) == "62378344\n"


def test_the_parser_is_built_only_once(python):
    python("-c", CHECK)
    assert (
        python("-c", f"import lark; lark.lark.load_grammar = None; {CHECK}")
        == "62378344\n"
    )


def test_kernels_are_kept_apart_for_each_instruction_set(python):
    for capability in ("AVX2", "AVX512"):
        pretend = f"import torch; torch.backends.cpu.get_cpu_capability = lambda: {capability!r}"
        assert python("-c", f"{pretend}\n{POOL}").split() == ["True", "0"]


def test_kernels_are_kept_and_compiled_again_if_damaged(root, python):
    assert [python("-c", POOL).split() for _ in range(2)] == [
        ["True", "0"],
        ["True", "1"],
    ]
    flip_a_bit(next(root.rglob("*.nbc")))
    assert python("-c", POOL).split() == ["True", "0"]
