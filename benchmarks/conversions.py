"""How long importing, comparing and exporting take on a small net and a large one, once imported."""

import tempfile
import time
from pathlib import Path

import torchvision
from common import machine, show

import archdsl
from archdsl.analysis.comparison import compare
from archdsl.runtime.exporting import export_onnx

# Each net, and the one that it is compared with.
NETS = {"resnet18": "resnet34", "resnet152": "resnet101"}


def seconds(work):
    start = time.perf_counter()
    work()
    return f"{time.perf_counter() - start:.2f}"


def row(net, other, path):
    written, loaded = torchvision.models.get_model(net), archdsl.load(net)
    return [
        net,
        seconds(lambda: archdsl.from_module(written, (3, 224, 224))),
        seconds(
            lambda: compare(archdsl.check(net).flat, archdsl.check(other).flat).moves()
        ),
        seconds(lambda: export_onnx(loaded, archdsl.check(net).flat, path)),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.onnx")
        row("resnet18", "resnet18", path)
        rows = [row(net, other, path) for net, other in NETS.items()]
    show(f"Seconds ({machine()})", [["Net", "Import", "Diff", "ONNX"], *rows])
