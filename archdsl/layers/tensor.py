"""What the checker knows about a tensor."""

from collections.abc import Iterable
from enum import Enum
from math import prod
from typing import NamedTuple

from archdsl.symbols import known, opaque

Shape = tuple[int, ...]

AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


class Layout(Enum):
    FIRST = "features first"
    LAST = "features last"
    IDS = "token ids"
    UNKNOWN = "lost to an earlier error"

    # Enum's own is written in Python, and tensors are the keys of the checker's memos.
    __hash__ = object.__hash__


class DType(Enum):
    """The kind of a tensor's values. Which float it is, `load` decides."""

    FLOAT = "float"
    INTEGER = "integer"

    __hash__ = object.__hash__


class Tensor(NamedTuple):
    """The type of a value: its shape without the batch axis, its layout and its dtype.

    Any size may be a `Sym` in place of an `int`.
    """

    shape: Shape
    layout: Layout = Layout.FIRST
    patches: bool = False
    """Tokens cut from a map, whose number fixes what each position means."""
    dtype: DType = DType.FLOAT

    @classmethod
    def ids(cls, *sizes: int) -> "Tensor":
        return cls(sizes, Layout.IDS, dtype=DType.INTEGER)

    @classmethod
    def unknown(cls) -> "Tensor":
        return cls((opaque(),), Layout.UNKNOWN)

    @property
    def feature_axis(self) -> int:
        """The axis of the features in PyTorch's terms, with the batch as axis 0."""
        return -1 if self.layout is Layout.LAST else 1

    @property
    def features(self) -> int:
        return self.shape[-1 if self.layout is Layout.LAST else 0]

    @property
    def spatial(self) -> Shape:
        """The sizes of all axes but the features."""
        if self.layout is Layout.IDS:
            return self.shape
        return self.shape[:-1] if self.layout is Layout.LAST else self.shape[1:]

    @property
    def rank(self) -> int:
        return len(self.spatial)

    @property
    def positions(self) -> int:
        return prod(self.spatial)

    @property
    def is_map(self) -> bool:
        return self.layout is Layout.FIRST and len(self.shape) > 1

    @property
    def is_vector(self) -> bool:
        return self.layout is Layout.FIRST and len(self.shape) == 1

    def resized(
        self, features: int | None = None, spatial: Iterable[int] | None = None
    ) -> "Tensor":
        features = self.features if features is None else features
        sizes = self.spatial if spatial is None else tuple(spatial)
        if self.layout is Layout.IDS:
            return Tensor.ids(*sizes)
        shape = (*sizes, features) if self.layout is Layout.LAST else (features, *sizes)
        return Tensor(shape, self.layout, self.patches, self.dtype)

    def blurred(self) -> "Tensor":
        """The same kind of tensor, of unknown size."""
        return self._replace(shape=tuple(opaque() for _ in self.shape))

    def describe(self) -> str:
        if self.layout is Layout.IDS:
            return f"{self} token ids"
        if self.layout is Layout.LAST:
            return f"the features-last tensor {self}"
        return f"the map {self}" if self.is_map else f"a vector of {self}"

    def __str__(self) -> str:
        return shape_text(self.shape)


def shape_text(shape: Iterable[object]) -> str:
    return "×".join(map(str, shape))


def differ(first: int, second: int) -> bool:
    """Whether two sizes are known to be different."""
    return known(first, second) and first != second
