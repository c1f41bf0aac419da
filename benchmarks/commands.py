"""Each job on a tiny net, ResNet-152 and ten times that: as a whole process, and as a call."""

import contextlib
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import safetensors.torch
from common import compile_as_installed, machine, ms, show
from torch import nn
from torchvision.models.resnet import Bottleneck, ResNet

import archdsl
from archdsl.resources import SPECS
from archdsl.runtime.exporting import export_onnx

DEPTHS = {"ResNet-152": [3, 8, 36, 3], "Ten times that": [30, 80, 360, 30]}
RESNET = (SPECS / "resnet.arch").read_text("utf-8").partition("net resnet18")[0]
TINY = "net N(classes = 1000) = 3×224×224 → CNN(8, 3, s=4) → GAP → Linear(classes)\n"
SERIAL = count()


def seconds(work):
    """The median of up to five runs; a slow job gets fewer."""
    times = []
    while len(times) < 5 and sum(times) < 5:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times)


def process(*arguments):
    command = [sys.executable, *arguments]
    return partial(subprocess.run, command, check=True, capture_output=True)


def jobs(text, written):
    """For each job, a process and a call. `written` makes the net in plain PyTorch."""
    Path("net.arch").write_text(text, "utf-8")
    Path("other.arch").write_text(
        text.replace("classes = 1000", "classes = 10"), "utf-8"
    )
    Path("model.py").write_text(archdsl.emit("net.arch"), "utf-8")
    model = archdsl.load("net.arch")
    safetensors.torch.save_file(model.state_dict(), "net.safetensors")
    renamed = nn.Sequential(nn.Identity(), archdsl.load("net.arch"))
    command = partial(process, "-m", "archdsl")

    def script(code):
        return process("-c", f"import archdsl; {code}")

    def new():
        # A new comment each time, so that nothing is kept from the last call.
        return f"{text}# {next(SERIAL)}\n"

    def checked():
        return archdsl.check(text=new())

    found = {
        "check": (command("check", "net.arch"), lambda: str(checked())),
        "check --batch": (
            command("check", "net.arch", "--batch", "8"),
            lambda: checked().to_json(batch=8),
        ),
        "costs": (command("costs", "net.arch"), lambda: str(archdsl.costs(checked()))),
        "compare": (
            command("compare", "net.arch", "other.arch"),
            lambda: str(archdsl.compare(checked(), "other.arch")),
        ),
        "build": (
            command("build", "net.arch"),
            lambda: archdsl.emit(text=new(), classes=next(SERIAL)),
        ),
        "sizes": (command("sizes", "net.arch"), lambda: archdsl.sizes(checked())),
        "fit": (
            command("fit", "net.arch", "--vary", "classes", "--params", "1G"),
            lambda: archdsl.fit(checked(), "classes", params="1G"),
        ),
        "fit --memory": (
            command("fit", "net.arch", "--vary", "batch", "--memory", "80G"),
            lambda: archdsl.fit(checked(), "batch", memory="80G"),
        ),
        "diff": (
            command("diff", "net.arch", "other.arch"),
            lambda: str(archdsl.diff(checked(), "other.arch")),
        ),
        "draw": (command("draw", "net.arch"), lambda: archdsl.draw(checked())),
        "fmt": (command("fmt", "net.arch"), lambda: archdsl.fmt(new())),
        "load": (script("archdsl.load('net.arch')"), lambda: archdsl.load(text=new())),
        "  by hand": (None, written),
        "load with weights": (
            script("archdsl.load('net.arch', weights='net.safetensors')"),
            lambda: archdsl.load(text=new(), weights="net.safetensors"),
        ),
        "load_weights": (None, lambda: archdsl.load_weights(model, "net.safetensors")),
        "  load_state_dict": (
            None,
            lambda: model.load_state_dict(
                safetensors.torch.load_file("net.safetensors")
            ),
        ),
        "  from a module with other names": (
            None,
            lambda: archdsl.load_weights(model, renamed),
        ),
        "import": (
            command("import", "model.py:N", "--input", "3x224x224"),
            lambda: archdsl.from_module(model, (3, 224, 224)),
        ),
    }
    if checked().params < 1e8:
        found["build --emit onnx"] = (
            command("build", "net.arch", "--emit", "onnx", "-o", "net.onnx"),
            lambda: export_onnx(model, checked().flat, Path("net.onnx")),
        )
    return found


if __name__ == "__main__":
    compile_as_installed()
    nets = {"Tiny": (TINY, None)} | {
        name: (
            f"{RESNET}net N(classes = 1000) = 3×224×224 → ResNet(Bottleneck, {depths}, classes)\n",
            partial(ResNet, Bottleneck, depths),
        )
        for name, depths in DEPTHS.items()
    }
    rows = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for text, written in nets.values():
            for job, ways in jobs(text, written).items():
                cell = " / ".join(ms(seconds(way)) if way else "-" for way in ways)
                rows.setdefault(job, [job]).append(cell)
    show(
        f"Milliseconds, as a process / as a call ({machine()})",
        [["Job", *nets], *rows.values()],
    )
