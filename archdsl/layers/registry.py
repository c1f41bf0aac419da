"""Every layer by name. Checking, generating code and the docs all read this one table."""

from functools import cache
from typing import NamedTuple, cast

from archdsl.diagnostics import UsageError
from archdsl.layers import (
    activation,
    attention,
    convolution,
    embedding,
    experts,
    linear,
    merge,
    noise,
    normalisation,
    pooling,
    rearrange,
    recurrent,
    resize,
)
from archdsl.layers.base import Layer
from archdsl.layers.functions import rearranging

FAMILIES = {
    "Convolutions": convolution,
    "Linear layers": linear,
    "Pools": pooling,
    "Norms": normalisation,
    "Activations": activation,
    "Noise": noise,
    "Rearranging": rearrange,
    "Patterns": rearranging,
    "Resizing": resize,
    "Tokens and positions": embedding,
    "Attention": attention,
    "Recurrent layers": recurrent,
    "Mixtures": experts,
    "Merges": merge,
}


class Entry(NamedTuple):
    """What a name stands for: `CNN` is `Conv` with `relu`, and `Dense` is plain `Linear`."""

    layer: type[Layer]
    relu: bool = False

    @property
    def name(self) -> str:
        return self.relu and self.layer.with_relu or self.layer.spelling()


NAMES: set[str] = set()
_BY_LOWER_NAME: dict[str, Entry] = {}
_REGISTERED: list[type[Layer]] = []


def names_of(layer: type[Layer]) -> list[str]:
    return [
        layer.__name__,
        *layer.aliases,
        *([layer.with_relu] if layer.with_relu else []),
    ]


# A plug-in may take any other built-in's name, so that a new layer breaks no one's own.
_CORE_NAMES = frozenset(
    """
    Conv CNN ConvT Linear Dense FC Scale Affine MP MaxPool AP AvgPool GAP GMP GSP AdaptiveAP
    AdaptiveMP LRN RN LocalResponseNorm BN BatchNorm LN LayerNorm RMSNorm GN GroupNorm
    InstanceNorm ReLU ReLU6 LeakyReLU PReLU ELU GELU SiLU Mish Hardswish Hardsigmoid Sigmoid
    Tanh Abs Exp Softmax LogSoftmax DO Dropout DropPath Noise Id Flatten Reshape Slice Shuffle
    PixelShuffle Tokens ChannelsLast ChannelsFirst Transpose Up Crop Pad Embed PosEmbed Sinusoid
    ClassToken Select Attention LSTM GRU Add Sub Mul Concat Res
    """.lower().split()
)


def register[AnyLayer: type[Layer]](layer: AnyLayer) -> AnyLayer:
    """Make a `Layer` usable in specs under its class name. Use it as a decorator."""
    if not (isinstance(layer, type) and issubclass(layer, Layer)):
        raise UsageError(
            f"only a subclass of archdsl.Layer can be registered, not {layer!r}"
        )
    if layer.module is Layer.module and layer.formula is Layer.formula:
        raise UsageError(
            f"{layer.__name__} must define `module`, which says how to build it"
        )
    fields = cast("type[Layer]", layer).argument_fields
    if unknown := set(layer.positional) - fields.keys():
        raise UsageError(
            f"{layer.__name__} has no field {unknown.pop()!r}, but lists it as positional"
        )
    if clashing := set(layer.named_inputs) & fields.keys():
        raise UsageError(
            f"{clashing.pop()!r} of {layer.__name__} cannot be both a field and an input"
        )
    for name in names_of(layer):
        earlier = _BY_LOWER_NAME.get(name.lower())
        if earlier and earlier.layer.is_built_in() and name.lower() not in _CORE_NAMES:
            continue
        # Running a notebook's cell again defines the same layer anew.
        if earlier and earlier.layer.__module__ != layer.__module__:
            raise UsageError(
                f"the name {name} is taken by a layer of {earlier.layer.__module__}"
            )
    for name in names_of(layer):
        NAMES.add(name)
        _BY_LOWER_NAME[name.lower()] = Entry(layer, relu=name == layer.with_relu)
    _REGISTERED.append(layer)
    return layer


def revision() -> int:
    """A number that changes whenever a layer is registered."""
    return len(_REGISTERED)


def find(name: str) -> Entry | None:
    """The layer of this name, in any letter case."""
    if name.lower() not in _CORE_NAMES:
        _load_installed_layers()
    return _BY_LOWER_NAME.get(name.lower())


def all_layers() -> list[type[Layer]]:
    _load_installed_layers()
    return list(dict.fromkeys(entry.layer for entry in _BY_LOWER_NAME.values()))


@cache
def _load_installed_layers() -> None:
    """Registers the layers of installed packages.

    Only when a name is not built in: searching the installed packages takes longer than a check.
    """
    from importlib.metadata import entry_points

    for entry_point in entry_points(group="archdsl.layers"):
        try:
            loaded = entry_point.load()
        except Exception as error:
            raise UsageError(
                f"the installed plugin {entry_point.value} cannot be loaded: {error!r}"
            ) from error
        if isinstance(loaded, type):
            register(loaded)


for _family in FAMILIES.values():
    for _layer in _family.LAYERS:
        register(_layer)
