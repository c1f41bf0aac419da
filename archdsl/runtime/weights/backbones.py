"""Load a net's checkpoint into a model that uses that net as a part, as in `body: resnet18 → Linear(2)`."""

from collections.abc import Callable
from dataclasses import replace

from archdsl.graph import Graph
from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.fitting import EXTRA, Fit
from archdsl.runtime.weights.naming import Receiver


def head_of(graph: Graph, prefix: str = "") -> list[str]:
    """The keys of the last layer with weights under a prefix."""
    layers = [node for node in graph if node.weights and node.module.startswith(prefix)]
    return [node.key(name) for node in layers[-1:] for name in node.weights]


def into_backbone(receiver: Receiver, by_name: Callable[[Receiver], Fit]) -> Fit | None:
    """The fit of the one such part that the checkpoint is for. The rest of the model starts anew."""
    graph = receiver.graph
    regions = {region for node in graph or () for region in node.regions()}
    paths = sorted({region.path for region in regions if region.is_net and region.path})
    fits = [
        each
        for path in paths
        if graph and (each := _into(f"{path}.", receiver, graph, by_name))
    ]
    return fits[0] if len(fits) == 1 else None


def _into(
    prefix: str, whole: Receiver, graph: Graph, by_name: Callable[[Receiver], Fit]
) -> Fit | None:
    own = {
        name.removeprefix(prefix): x
        for name, x in whole.tensors.items()
        if name.startswith(prefix)
    }
    # Its own head may have been given other classes.
    written = dict.fromkeys(
        (name.removeprefix(prefix) for name in head_of(graph, prefix)), ()
    )
    skip = [name.removeprefix(prefix) for name in whole.skip]
    try:
        found = by_name(Receiver(own, None, skip, written, whole.companions))
    except WeightsError:
        return None
    # The end of the net may have been cut off. But more of a stage that it has means a deeper net.
    stages = {name.partition(".")[0] for name in own}
    dropped = found.problems.pop(EXTRA, [])
    if (
        found.faults
        or not found.tensors
        or any(name.partition(".")[0] in stages for name in dropped)
    ):
        return None
    tensors = {prefix + name: x for name, x in found.tensors.items()}
    skipped = [prefix + name if name in own else name for name in found.report.skipped]
    report = replace(
        found.report,
        matched_by=f"{found.report.matched_by}, under {prefix[:-1]}",
        loaded=list(tensors),
        restarted=[
            name
            for name in whole.tensors
            if name not in tensors and name not in skipped
        ],
        skipped=skipped,
        dropped=dropped,
    )
    origins = {prefix + name: origin for name, origin in found.origins.items()}
    return Fit(tensors, report, {}, found.map, origins)
