"""Work out what an unknown name was meant to be."""

import re
from collections.abc import Collection

from archdsl.diagnostics import Diagnostic, Edit, Fix, Premise, Span
from archdsl.diagnostics.words import as_call, listed, near_spellings
from archdsl.evaluate.functions import BUILT_INS
from archdsl.layers import registry
from archdsl.resources import bundled
from archdsl.syntax import tree

_ELSEWHERE = {
    "pool": "say which: MP(k) for the maximum, AP(k) for the mean, or GAP over the whole map",
    "norm": "say which: BN, LN, GN(groups), RMSNorm or LRN",
    "act": "say which: ReLU, GELU, SiLU, Tanh…",
    "activation": "say which: ReLU, GELU, SiLU, Tanh…",
    "input": "start the chain with the input's shape, as in 3×224×224 → …",
    "output": "end the chain with its last layer; name several results with Outputs(a=A, b=B)",
    "sequential": "join layers with →; a labelled group, name: (A → B), is an nn.Sequential",
    "nn": "layers have no prefix, and no input size: write Conv(out, k) or Linear(out)",
    "cin": "`cin`, the number of features arriving, exists only in a block",
    "x": "`x`, the tensor that enters, exists only in a net or a block, and only if no label has that name",
    "null": "write none",
    **dict.fromkeys(
        ["fft", "ifft", "rfftn", "irfftn"],
        "write rfft(t, axis=…) and irfft(t, n, axis=…); a list of axes transforms each",
    ),
    **dict.fromkeys(
        [
            "transformer",
            "transformerblock",
            "transformerlayer",
            "transformerencoder",
            "transformerencoderlayer",
        ],
        "one layer of it is Res(LN → Attention(heads)) → Res(LN → Linear(4 * cin) → GELU → Linear(cin)), "
        'as a block; or start the file with from "vit" import Encoder',
    ),
}
_SYNONYMS = {
    "convolution": "Conv",
    "convtranspose": "ConvT",
    "deconv": "ConvT",
    "maxpooling": "MP",
    "avgpooling": "AP",
    "averagepooling": "AP",
    "averagepool": "AP",
    "adaptiveavgpool": "AdaptiveAP",
    "adaptivemaxpool": "AdaptiveMP",
    "globalaveragepooling": "GAP",
    "globalavgpool": "GAP",
    "globalmaxpooling": "GMP",
    "globalmaxpool": "GMP",
    "embedding": "Embed",
    "identity": "Id",
    "upsampling": "Up",
    "zeropad": "Pad",
    "zeropadding": "Pad",
    "swish": "SiLU",
    "multiheadattention": "Attention",
    "mha": "Attention",
    "residual": "Res",
    "cat": "Concat",
    "concatenate": "Concat",
    "stochasticdepth": "DropPath",
}
# These may mean something else, or read their arguments in another way.
_RELATIVES = {
    "fullyconnected": "FC",
    "batchnormalization": "BN",
    "layernormalization": "LN",
    "upsample": "Up",
    "skip": "Res",
    "multiply": "Mul",
    "concatenation": "Concat",
    "permute": "Rearrange",
    "view": "Reshape",
    "spatialdropout": "ChannelDropout",
    "simplernn": "RNN",
    "normalize": "L2Norm",
    "spacetodepth": "PixelUnshuffle",
}
# For others, a rank in the name makes another layer: Dropout2d drops whole channels.
_OF_ANY_RANK = (
    *("Conv", "ConvT", "BN", "InstanceNorm", "Up", "Pad"),
    *("MP", "AP", "GMP", "GAP", "AdaptiveMP", "AdaptiveAP"),
)
_MOST_IMPORTS = 3
_RANK = re.compile("([123])d")


def unknown_name(
    node: tree.NameExpr, visible: Collection[str], declared: Collection[str]
) -> Diagnostic:
    """The error for a name that is not in scope.

    `visible` holds the file's names that are in scope, `declared` all that it defines.
    """
    name = node.name
    noun = "layer or block" if name[0].isupper() else "name"
    diagnostic = Diagnostic("unknown-name", f"there is no {noun} `{name}`", node.span)
    if name in declared:
        diagnostic.message = f"`{name}` is not defined here"
        diagnostic.help = "parameters belong to their definition, and a label can be used only further right"
    elif advice := _advice(name):
        diagnostic.help = advice
        if (entry := _counterpart(name)) and entry.name not in declared:
            diagnostic.fixes = [_renamed(node, entry)]
    elif imports := _imports_of(name):
        diagnostic.message = f"`{name}` is bundled, but this file does not import it"
        diagnostic.help = f"start the file with {listed(imports[:_MOST_IMPORTS], 'or')}"
        first = node.span.source.line_start(1)
        start = Span(node.span.source, first, first)
        if len(imports) == 1 and imports[0].endswith(f" {name}"):
            diagnostic.fixes = [
                Fix(f"add {imports[0]}", (Edit(start, f"{imports[0]}\n"),))
            ]
    elif near := near_spellings(name, [*registry.NAMES, *BUILT_INS, *visible]):
        diagnostic.help = f"did you mean {listed(near, 'or')}?"
        diagnostic.fixes = [Fix.replacing(node.span, word) for word in near]
    else:
        diagnostic.help = (
            "`archdsl explain` lists the layers; define others with `block`"
        )
    return diagnostic


def _imports_of(name: str) -> list[str]:
    """The import lines that would define a name, whatever its letter case and underscores."""
    wanted = name.lower().replace("_", "")
    shared = [(own, path) for own, path in bundled("let") if path.stem == "parts"]
    found = [
        (own != name, f'from "{path.stem}" import {own}')
        for own, path in (*bundled("net"), *bundled("block"), *shared)
        if own.lower().replace("_", "") == wanted
    ]
    return [line for differs, line in found if differs == min(found)[0]]


def _advice(name: str) -> str | None:
    word = name.lower().replace("_", "")
    base = re.sub(r"[123]d$", "", word)
    if advice := _ELSEWHERE.get(base.rstrip("0123456789").removesuffix("ing")):
        return advice
    if entry := _counterpart(name):
        if not _RANK.search(word):
            return f"write {_signature(entry)}"
        if entry.name in _OF_ANY_RANK:
            return (
                f"write {_signature(entry)}: the rank and the input size are inferred"
            )
        return f"the nearest layer is {_signature(entry)}, which may not be the same"
    numbered = re.fullmatch(r"([a-z]+)(\d+)((?:x\d+)*)", word)
    if numbered and not _imports_of(name) and (entry := registry.find(numbered[1])):
        layer, number = entry.name, numbered[2]
        return (
            f"to repeat it write {layer}^{number}; to give its size, {_signature(entry)}; "
            f"to name it, {name.lower()}: {layer}"
        )
    return None


def _base(name: str) -> str:
    return _RANK.sub("", name.lower()).replace("_", "")


def _counterpart(name: str) -> registry.Entry | None:
    """The layer that is nearest to the one that another library calls by this name."""
    base = _base(name)
    if base == "dropout" and _RANK.search(name.lower()):
        return registry.find("ChannelDropout")
    return registry.find(_SYNONYMS.get(base) or _RELATIVES.get(base, base))


def _renamed(node: tree.NameExpr, entry: registry.Entry) -> Fix:
    rank = _RANK.search(node.name.lower())
    return Fix(
        f"write {entry.name}",
        (Edit(node.span, entry.name),),
        certain=_base(node.name) not in _RELATIVES
        and (not rank or entry.name in _OF_ANY_RANK),
        premise=Premise(node.span, "rank", int(rank[1])) if rank else None,
    )


def _signature(entry: registry.Entry) -> str:
    required = [
        name for name, field in entry.layer.argument_fields.items() if field.is_required
    ]
    return as_call(entry.name, ", ".join(required))
