"""`optimize` against hand-written PyTorch and the fastest engines, in inference and in training."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import peers
import torch
from common import machine, ms, relay, show

import archdsl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.memory import Peak

NETS = {
    "inference": "alexnet vgg16 resnet18 resnet50 mobilenet_v2 vit_b_16 densenet121 convnext_tiny",
    # None of these played a part in tuning the training form.
    "training": """squeezenet1_1 shufflenet_v2_x1_0 mnasnet1_0 mobilenet_v3_small resnet34 vgg11_bn
        regnet_x_400mf efficientnet_b1 vit_b_32 densenet169""",
}


def infer(model, x):
    with torch.inference_mode():
        model(x).flatten()[0].item()


def step(model, optimiser, x):
    optimiser.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimiser.step()
    loss.item()


def compiled(model):
    """With CUDA graphs. `max-autotune` would take minutes for each net and batch."""
    return torch.compile(model, mode="reduce-overhead", dynamic=False)


def example(net, batch, device):
    return torch.randn(batch, *archdsl.check(net).inputs[0], device=device)


def inference(net, batch, device, written, loaded):
    x = example(net, batch, device)
    fast, half = (
        archdsl.optimize(loaded, batch, dtype=dtype) for dtype in (None, torch.bfloat16)
    )
    contenders = {
        name: partial(infer, model, x)
        for name, model in [("eager", written.eval()), ("ours", fast), ("bf16", half)]
    }
    if device == "cpu":
        with tempfile.TemporaryDirectory() as folder:
            peers.export(
                written, (example(net, 2, device),), onnx := Path(folder, "net.onnx")
            )
            contenders |= peers.engines(written, (x,), onnx, ("f32", "bf16"))
    else:
        contenders["torch.compile"] = partial(infer, compiled(written), x)
        for _ in range(3):
            contenders["torch.compile"]()
    times = relay(contenders)
    eager, ours, bf16, peer_bf16 = (
        times.pop(name, None) for name in ("eager", "ours", "bf16", "OpenVINO bf16")
    )
    best = min(times, key=times.get)
    low = f"{peer_bf16 / bf16:.2f}×" if peer_bf16 else ms(bf16)
    return eager / ours, [
        ms(eager),
        f"{eager / ours:.2f}×",
        f"{times[best] / ours:.2f}×",
        best,
        fast.tuning.engine,
        low,
        f"{half.tuning.error:.0e}",
    ]


def training(net, batch, device, written, loaded):
    x = example(net, batch, device)
    models = {"eager": written, "ours": archdsl.optimize(loaded, batch, training=True)}
    if device != "cpu":
        models["compiled"] = compiled(written)
    steps = {
        name: partial(
            step, model.train(), torch.optim.SGD(model.parameters(), lr=1e-6), x
        )
        for name, model in models.items()
    }
    peaks = {}
    for name in ("eager", "ours"):
        with Peak(models[name].parameters()) as peak:
            steps[name]()
        peaks[name] = peak.most
    if "compiled" in steps:
        for _ in range(3):
            steps["compiled"]()
    times = relay(steps, rounds=2)
    gain = times["eager"] / times["ours"]
    peer = [f"{times['compiled'] / times['ours']:.2f}×"] if "compiled" in times else []
    return gain, [
        ms(times["eager"]),
        f"{gain:.2f}×",
        f"{peaks['ours'] / peaks['eager'] - 1:+.0%}",
        *peer,
    ]


TABLES = {
    "inference": (
        inference,
        [
            "Eager, ms",
            "Over eager",
            "Over best peer",
            "Best peer",
            "Runs on",
            "bf16 over peer's",
            "bf16 error",
        ],
    ),
    "training": (
        training,
        ["Eager step, ms", "Over eager", "Peak memory", "Over torch.compile"],
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--batches", type=int, nargs="+", help="1 and 8 on the CPU; 1 and 128 on CUDA"
    )
    parser.add_argument("--only", choices=TABLES)
    given = parser.parse_args()
    device = torch.cuda.get_device_name() if given.device == "cuda" else "cpu"
    print(f"{machine()}, torch {torch.__version__}, {device}")
    for title in [given.only] if given.only else TABLES:
        measure, heading = TABLES[title]
        rows, gains = [], []
        for net in given.nets or NETS[title].split():
            # Nets share their classes, and a class is compiled only so many times.
            torch.compiler.reset()
            models = peers.pair(net, given.device)
            for batch in given.batches or [1, 8 if given.device == "cpu" else 128]:
                gain, cells = measure(net, batch, given.device, *models)
                rows.append([f"{net}, {batch}", *cells])
                gains.append(gain)
                print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
        show(title.capitalize(), [["Net, batch", *heading][: len(rows[0])], *rows])
        print(f"Geometric mean over eager: {geometric_mean(gains):.2f}×")
