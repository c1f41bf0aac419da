"""`optimize` against ONNX Runtime and OpenVINO, on one net of each bundled family."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import peers
import torch
from common import machine, ms, relay, show

import archdsl
from archdsl.runtime.examples import example_inputs

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.families import FAMILIES

HEADING = [
    "Net, batch",
    "archdsl",
    "ONNX Runtime",
    "OpenVINO",
    "Over the best",
    "Runs on",
]


def loaded(net):
    return archdsl.load(net, **FAMILIES.get(net, {})).eval()


def exported(net, folder):
    """The net as an ONNX file for any batch."""
    path = Path(folder, net, "net.onnx")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        peers.export(loaded(net), inputs_of(net, 2), path)
    return path


def inputs_of(net, batch):
    graph = archdsl.check(net, **FAMILIES.get(net, {})).flat
    return example_inputs(graph, batch, torch.device("cpu"), torch.float32)


@torch.no_grad()
def row(net, model, batch, onnx):
    inputs, fast = inputs_of(net, batch), archdsl.optimize(model, batch)
    contenders = {"archdsl": lambda: fast(*inputs)} | peers.engines(model, inputs, onnx)
    times = relay(contenders, seconds=0.15)
    gain = min(t for name, t in times.items() if name != "archdsl") / times["archdsl"]
    cells = [ms(times[name]) if name in times else "–" for name in HEADING[1:4]]
    return gain, [f"{net}, {batch}", *cells, f"{gain:.2f}×", fast.tuning.engine]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(FAMILIES))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument(
        "--keep", help="a folder that keeps the ONNX files between runs"
    )
    given, found = parser.parse_args(), []
    for net in given.nets:
        with tempfile.TemporaryDirectory() as folder:
            model, onnx = loaded(net), exported(net, given.keep or folder)
            for batch in given.batches:
                found.append(row(net, model, batch, onnx))
                print(*found[-1][1], sep=" | ", file=sys.stderr, flush=True)
    gains, rows = zip(*found)
    show(f"In ms, on {machine()}", [HEADING, *rows])
    print(f"Geometric mean: {geometric_mean(gains):.2f}×, least {min(gains):.2f}×")


if __name__ == "__main__":
    main()
