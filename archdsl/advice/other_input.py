"""Look for an input near the net's own that cures a fault in its sizes."""

from archdsl.advice import sizes
from archdsl.advice.probing import Prober
from archdsl.analysis.report import Report
from archdsl.layers import Tensor
from archdsl.layers.functions.elementwise import Elementwise

_WORK = 100_000
_INPUT_REACH = 64


def other_input(report: Report, nets_in_file: int) -> str | None:
    """Advice to use the nearest input at which a faulty net is sound, if there is one."""
    prober = Prober(report)
    x = prober.inputs[0]
    assert report.circuit is not None
    work, cost = _WORK // nets_in_file, 20 + report.circuit.size // 2

    def works(new: dict[int, int]) -> bool:
        nonlocal work
        work -= cost
        circuit = prober.run(prober.resized(new)) if work > 0 else None
        return bool(circuit and not circuit.failed)

    if not x.is_map or prober.fails_at_any_size():
        return None
    broadcasts = any(
        n.problem and isinstance(n.layer, Elementwise) for n in report.flat
    )
    # The last two axes of a clip are alike, and its depth is not.
    for axes in dict.fromkeys(
        [
            range(x.rank),
            range(x.rank)[-2:],
            *(range(axis, axis + 1) for axis in range(x.rank)),
        ]
    ):
        own = [x.spatial[axis] for axis in axes]
        near = (range(max(n - _INPUT_REACH, 1), n + _INPUT_REACH + 1) for n in own)
        tried = sorted(set().union(*near))
        working = [n for n in tried if works(dict.fromkeys(axes, n))]
        # At one small size a branch may shrink to a single cell, which broadcasts by chance.
        is_chance = broadcasts and len(working) == 1 and 2 * working[0] < min(own)
        if not working or is_chance or work <= 0:
            continue
        nearest = {axis: _nearest(working, x.spatial[axis]) for axis in axes}
        if works(nearest):
            return _input_advice(
                prober.resized(nearest)[0], sizes.pattern(working, tried)
            )
    return None


def _nearest(options: list[int], size: int) -> int:
    return min(options, key=lambda option: (abs(option - size), -option))


def _input_advice(nearest: Tensor, pattern: tuple[int, list[int]] | None) -> str:
    if pattern is None or pattern[0] == 1:
        return f"use an input of {nearest}, the nearest that fits"
    multiple = sizes.multiple_text(*pattern)
    return f"make the input's size a {multiple}: the nearest is {nearest}"
