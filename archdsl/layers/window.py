"""The size rule that convolutions and pools share."""

from typing import Any, NamedTuple

from archdsl.layers.arguments import per_axis
from archdsl.layers.axis_maps import AxisMap, Sliding
from archdsl.layers.base import Footprint, Misfit
from archdsl.layers.lowering import compact
from archdsl.layers.tensor import Shape, Tensor, shape_text
from archdsl.symbols import choose, known, opaque, same


class Window(NamedTuple):
    """A kernel sliding over a map, with one entry per spatial axis."""

    reach: Shape
    """The cells that the kernel spans, dilation included."""
    stride: Shape
    padding: Shape | None
    """The cells added on each side; None for `same` and `causal`, which both give `ceil(n / s)`."""
    ceil: bool = False

    @classmethod
    def of(
        cls, rank: int, k: Any, s: Any, p: Any, d: Any = 1, ceil: bool = False
    ) -> "Window":
        reach = tuple(
            d * (k - 1) + 1 for k, d in zip(per_axis(k, rank), per_axis(d, rank))
        )
        stride = per_axis(s, rank)
        if not isinstance(p, str):
            return cls(reach, stride, per_axis(p, rank), ceil)
        if p in ("same", "causal"):
            return cls(reach, stride, None)
        return cls(
            reach, stride, tuple(r // 2 if p == "half" else 0 for r in reach), ceil
        )

    @property
    def unstrided(self) -> bool:
        return all(same(step, 1) for step in self.stride)

    @property
    def centred(self) -> bool:
        """Whether `same` adds as many cells before as after, whatever the input."""
        return self.unstrided and known(self.reach) and all(r % 2 for r in self.reach)

    def written_padding(self, p: Any) -> Any:
        """The padding for PyTorch: as it was given, or the numbers that its rule stands for."""
        if not isinstance(p, str):
            return p
        return compact(self.padding or tuple(r // 2 for r in self.reach))

    def slide(self, sizes: Shape) -> Shape:
        if self.padding is None:
            return tuple((n + s - 1) // s for n, s in zip(sizes, self.stride))
        return tuple(map(self._slide, sizes, self.reach, self.stride, self.padding))

    def _slide(self, size: int, reach: int, stride: int, padding: int) -> Any:
        room = size + 2 * padding - reach
        if self.ceil is False:
            return room // stride + 1
        last = (room + stride - 1) // stride
        # PyTorch drops a window that would start in the padding.
        cannot = known(reach, stride, padding) and stride + padding <= reach
        rounded_up = choose(
            not cannot and last * stride >= size + padding, last, last + 1
        )
        return choose(self.ceil, rounded_up, room // stride + 1)

    def axis_map(self, p: Any) -> AxisMap:
        """The axis map of a channels-first input. `p` is the padding as it was given."""
        rule = [r - 1 if is_causal(p) else (r - 1) // 2 for r in self.reach]
        sides = zip(self.padding or rule, self.reach, self.stride)
        return None, *(
            Sliding(at, before, reach) if stride == 1 else None
            for at, (before, reach, stride) in enumerate(sides, 1)
        )

    @property
    def footprint(self) -> Footprint:
        return list(zip(self.reach, self.stride))

    def check(self, kind: str, x: Tensor, features: int) -> None:
        if any(known(size) and size < 1 for size in self.slide(x.spatial)):
            padded = [n + 2 * p for n, p in zip(x.spatial, self.padding or ())]
            after = (
                ""
                if same(tuple(padded), x.spatial)
                else f", {shape_text(padded)} when padded"
            )
            raise Misfit(
                "too-small",
                f"the {shape_text(self.reach)} kernel of {kind} is larger than its "
                f"{shape_text(x.spatial)} input{after}",
                "use a smaller kernel, more padding, or a larger input",
                x.resized(features, (opaque() for _ in x.spatial)),
            )


def is_causal(p: Any) -> bool:
    return same(p, "causal")


def refuse_causal(kind: str, p: Any, result: Tensor) -> None:
    if is_causal(p):
        help = "put Pad([[before, 0]]) in front of it, with a pair for each axis"
        raise Misfit("value", f"p=causal is for Conv, not for {kind}", help, result)
