"""Shapes in a chain: the input at the head of a net, and assertions after it."""

from math import prod

from archdsl.diagnostics import Fault, Fix
from archdsl.evaluate import plan
from archdsl.layers import Layout, Shape, Tensor
from archdsl.layers.rearrange import WILDCARD
from archdsl.layers.tensor import differ, shape_text
from archdsl.symbols import known, opaque
from archdsl.wiring.circuit import Wire

_USUAL_CHANNELS = (1, 3, 4)


def input_tensor(claim: plan.Claim) -> Tensor:
    if any(size is WILDCARD for size in claim.shape):
        help = "give a typical size; the module takes any that its weights allow, and any batch"
        raise Fault(
            "input", "an input needs a number for each size", claim.span, help=help
        )
    if claim.crossed and known(claim.shape) and (doubt := _doubt(claim.shape)):
        looks, meant = doubt
        raise Fault(
            "input",
            f"the input {shape_text(claim.shape)} looks {looks}",
            claim.span,
            help=f"write {shape_text(meant)}; if it is as you meant, write {list(claim.shape)}",
            fixes=[Fix.replacing(claim.span, shape_text(meant))],
        )
    if claim.layout is Layout.IDS:
        return Tensor.ids(*claim.shape)
    return Tensor(claim.shape, claim.layout or Layout.FIRST)


def _doubt(shape: Shape) -> tuple[str, Shape] | None:
    """How a shape seems to depart from channels first without a batch, and what was meant."""
    first, *middle, last = shape
    if (
        len(shape) >= 4
        and shape[1] in _USUAL_CHANNELS
        and min(shape[2:]) > 4
        and first not in (3, 4)
    ):
        return "batched, but shapes have no batch axis", shape[1:]
    if (
        len(shape) >= 3
        and last in _USUAL_CHANNELS
        and min(middle) > 4
        and (first > 4 or len(shape) > 3)
    ):
        if first == 1 or (len(shape) == 4 and middle[0] == middle[1] != first):
            return (
                "batched and channels-last, but channels come first and there is no batch axis",
                (last, *middle),
            )
        return "channels-last, but channels come first", (last, first, *middle)
    if len(shape) == 2 and min(shape) > 4 and max(shape) <= 2 * min(shape):
        return "like an image without its channels", (1, *shape)
    return None


def check_claim(claim: plan.Claim, wire: Wire) -> None:
    x = wire.tensor
    if x.layout is Layout.UNKNOWN:
        return
    fits = len(claim.shape) == len(x.shape) and not any(
        claimed is not WILDCARD and differ(claimed, size)
        for claimed, size in zip(claim.shape, x.shape)
    )
    is_told = x.layout is Layout.PLAIN and claim.layout is not Layout.IDS
    if fits and (is_told or claim.layout in (None, x.layout)):
        return
    if fits:
        claimed = Tensor(claim.shape, claim.layout or x.layout).describe()
        raise Fault(
            "claim", f"this should be {claimed}, but is {x.describe()}", claim.span
        )
    raise Fault(
        "claim",
        f"the shape here is {x}, not {shape_text(claim.shape)}",
        claim.span,
        related=[(wire.span, f"gives {x}")],
        help=_advice(claim, x),
    )


def _advice(claim: plan.Claim, x: Tensor) -> str | None:
    if not known(x) or any(size is WILDCARD for size in claim.shape):
        return None
    if claim.shape == (*x.shape[1:], x.shape[0]):
        return f"channels come first: write {x}"
    if claim.shape[1:] == x.shape:
        return f"shapes have no batch axis: write {x}"
    if prod(claim.shape) == prod(x.shape):
        change = (
            "Flatten"
            if len(claim.shape) == 1
            else f"Reshape({shape_text(claim.shape)})"
        )
        return f"a shape in a chain only checks; to change the shape write {change}"
    return None


def settled(claim: plan.Claim, x: Tensor, holds: bool) -> Tensor:
    """The tensor after a claim. If it holds it fills in unknown sizes; if not, disputed ones are lost."""
    if len(claim.shape) != len(x.shape) or x.layout is Layout.UNKNOWN:
        return Tensor.unknown()
    if holds:
        sizes = (
            size if claimed is WILDCARD else claimed
            for claimed, size in zip(claim.shape, x.shape)
        )
    else:
        sizes = (
            opaque() if claimed is not WILDCARD and differ(claimed, size) else size
            for claimed, size in zip(claim.shape, x.shape)
        )
    return x._replace(shape=tuple(sizes))
