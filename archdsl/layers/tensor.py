"""What the checker knows about a tensor."""

from collections.abc import Iterable, Sequence
from enum import Enum
from math import prod
from typing import NamedTuple

from archdsl.symbols import known, opaque

Shape = tuple[int, ...]
Bounds = tuple[int, int]

AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


class Layout(Enum):
    FIRST = "features first"
    LAST = "features last"
    IDS = "token ids"
    PLAIN = "axes without a meaning"
    UNKNOWN = "lost to an earlier error"

    # Enum's own is written in Python, and tensors are the keys of the checker's memos.
    __hash__ = object.__hash__


_FEATURES_LAST = (Layout.LAST, Layout.PLAIN)


class DType(Enum):
    """The kind of a tensor's values. Which float it is, `load` decides."""

    FLOAT = "float"
    FLOAT32 = "float32"
    """Computed from integers alone. It stays float32 in a 16-bit model, which keeps positions exact."""
    INTEGER = "integer"
    BOOLEAN = "boolean"

    __hash__ = object.__hash__

    @property
    def is_float(self) -> bool:
        return self in (DType.FLOAT, DType.FLOAT32)


class Tensor(NamedTuple):
    """The type of a value: its shape without the batch axis, its layout and its dtype.

    Any size may be a `Sym` in place of an `int`.
    """

    shape: Shape
    layout: Layout = Layout.FIRST
    patches: bool = False
    """Tokens cut from a map, whose number fixes what each position means."""
    dtype: DType = DType.FLOAT
    batch: Shape | None = ()
    """The sizes that `Each` has folded into the batch axis. None if it has no batch axis, like a weight."""
    bounds: Bounds | None = None
    """Its smallest and largest values, if they are integers that the checker can work out."""

    @classmethod
    def ids(cls, *sizes: int) -> "Tensor":
        return cls(sizes, Layout.IDS, dtype=DType.INTEGER)

    @classmethod
    def unknown(cls) -> "Tensor":
        return cls((opaque(),), Layout.UNKNOWN)

    @property
    def feature_axis(self) -> int:
        """The axis of the features in PyTorch's terms, with the batch as axis 0."""
        return -1 if self.layout in _FEATURES_LAST else 1

    @property
    def features(self) -> int:
        return (
            self.shape[-1 if self.layout in _FEATURES_LAST else 0] if self.shape else 1
        )

    @property
    def spatial(self) -> Shape:
        """The sizes of all axes but the features."""
        if self.layout is Layout.IDS:
            return self.shape
        return self.shape[:-1] if self.layout in _FEATURES_LAST else self.shape[1:]

    @property
    def rank(self) -> int:
        return len(self.spatial)

    def claim(self) -> str:
        """How a spec writes its shape and layout."""
        forms = {Layout.IDS: "Ids({})", Layout.LAST: "Seq({})", Layout.FIRST: "Map({})"}
        form = "[{}]" if self.is_vector else forms.get(self.layout, "[{}]")
        return form.format(", ".join(map(str, self.shape)))

    @property
    def positions(self) -> int:
        return prod(self.spatial)

    @property
    def is_map(self) -> bool:
        return self.layout is Layout.FIRST and len(self.shape) > 1

    @property
    def is_vector(self) -> bool:
        return self.layout is Layout.FIRST and len(self.shape) == 1

    @property
    def is_batched(self) -> bool:
        return self.batch is not None

    @property
    def copies(self) -> int:
        """How many tensors of this shape there are for each sample."""
        return prod(self.batch or ())

    def reshaped(self, shape: Iterable[int], layout: Layout = Layout.PLAIN) -> "Tensor":
        """The same kind of values in another shape. One axis is always a vector."""
        shape = tuple(shape)
        if len(shape) < 2 or layout is Layout.IDS:
            layout = Layout.FIRST if len(shape) == 1 else Layout.PLAIN
        return Tensor(shape, layout, False, self.dtype, self.batch)

    def resized(
        self, features: int | None = None, spatial: Iterable[int] | None = None
    ) -> "Tensor":
        features = self.features if features is None else features
        sizes = self.spatial if spatial is None else tuple(spatial)
        if self.layout is Layout.IDS:
            shape = sizes
        elif self.layout is not Layout.PLAIN or self.shape:
            last = self.layout in _FEATURES_LAST
            shape = (*sizes, features) if last else (features, *sizes)
        else:
            return self
        return Tensor(shape, self.layout, self.patches, self.dtype, self.batch)

    def blurred(self) -> "Tensor":
        """The same kind of tensor, of unknown size."""
        return self._replace(shape=tuple(opaque() for _ in self.shape))

    def describe(self) -> str:
        if self.layout is Layout.IDS:
            return f"{self} token ids"
        if self.layout is Layout.LAST:
            return f"the features-last tensor {self}"
        if self.layout is Layout.PLAIN:
            return f"the plain tensor {self}" if self.shape else "a scalar"
        return f"the map {self}" if self.is_map else f"a vector of {self}"

    def __str__(self) -> str:
        return shape_text(self.shape)


def shape_text(shape: Iterable[object]) -> str:
    return "×".join(map(str, shape)) or "[]"


def differ(first: int, second: int) -> bool:
    """Whether two sizes are known to be different."""
    return known(first, second) and first != second


def common_float(tensors: Iterable[Tensor]) -> DType:
    """The float that these tensors are computed in together."""
    in_models = any(x.dtype is DType.FLOAT for x in tensors)
    return DType.FLOAT if in_models else DType.FLOAT32


def common_dtype(tensors: Sequence[Tensor]) -> DType:
    """The dtype that holds the values of all these tensors."""
    if any(x.dtype.is_float for x in tensors):
        return common_float(tensors)
    has_integers = any(x.dtype is DType.INTEGER for x in tensors)
    return DType.INTEGER if has_integers else DType.BOOLEAN
