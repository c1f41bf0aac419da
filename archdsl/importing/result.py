"""What an import gives."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class ImportedSpec(str):
    """The text of a spec, with what belongs beside it."""

    map: Mapping[str, Any] | None = None
    """How the model's checkpoints load into it; None if they do by name."""
    constants: Mapping[str, "Tensor"] = {}
    """The values of those of its buffers that no checkpoint has, by their keys."""
    faults: Sequence[str] = ()
    """Why PyTorch cannot run the model, if it cannot."""
    warnings: Sequence[str] = ()
    """Likely mistakes in the model, and what was not proved."""
