"""Hand-written models, and the engines that archdsl is compared with."""

import tempfile
from pathlib import Path

import torch
import torchvision
from torch import nn

import archdsl
from archdsl.runtime.tuning.cpu.selection import optional


def alexnet():
    def conv(*sizes, **options):
        return nn.Conv2d(*sizes, **options), nn.ReLU(inplace=True)

    def lrn_and_pool():
        return nn.LocalResponseNorm(5, 5e-4, 0.75, 2), nn.MaxPool2d(3, 2)

    def dense(features):
        return nn.Linear(features, 4096), nn.ReLU(inplace=True), nn.Dropout()

    return nn.Sequential(
        *conv(3, 96, 11, stride=4),
        *lrn_and_pool(),
        *conv(96, 256, 5, padding=2),
        *lrn_and_pool(),
        *conv(256, 384, 3, padding=1),
        *conv(384, 384, 3, padding=1),
        *conv(384, 256, 3, padding=1),
        nn.MaxPool2d(3, 2),
        nn.Flatten(),
        *dense(9216),
        *dense(4096),
        nn.Linear(4096, 1000),
    )


class UNet(nn.Module):
    def __init__(self, widths=(64, 128, 256, 512, 1024)):
        super().__init__()
        self.down = nn.ModuleList(map(self.double, (3, *widths), widths))
        self.grow = nn.ModuleList(
            nn.ConvTranspose2d(2 * c, c, 2, 2) for c in widths[-2::-1]
        )
        self.up = nn.ModuleList(self.double(2 * c, c) for c in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def double(cin, c):
        pairs = (
            (
                nn.Conv2d(each, c, 3, padding=1, bias=False),
                nn.BatchNorm2d(c),
                nn.ReLU(inplace=True),
            )
            for each in (cin, c)
        )
        return nn.Sequential(*(layer for pair in pairs for layer in pair))

    def forward(self, x):
        skips = []
        for down in self.down[:-1]:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, up in zip(self.grow, self.up):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


def hand_written(net):
    model = {"alexnet": alexnet, "unet": UNet}.get(
        net, lambda: torchvision.models.get_model(net)
    )()
    if net.startswith("vit"):
        nn.init.normal_(model.heads.head.weight, std=0.02)
    return model


def engines(model, x):
    """ONNX Runtime and OpenVINO on the model as PyTorch exports it, with PyTorch's number of threads."""
    import onnxruntime

    threads, array = torch.get_num_threads(), x.numpy()
    core = optional("engine").ov.Core()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "net.onnx"))
        torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        f32, bf16 = (
            core.compile_model(
                path, "CPU", settings | {"INFERENCE_PRECISION_HINT": precision}
            ).create_infer_request()
            for precision in ("f32", "bf16")
        )
    return {
        "ONNX Runtime": lambda: session.run(None, {"x": array}),
        "OpenVINO": lambda: f32.infer([array], share_inputs=True),
        "OpenVINO bf16": lambda: bf16.infer([array], share_inputs=True),
    }


def pair(net, device):
    """The hand-written model and archdsl's."""
    return hand_written(net).to(device), archdsl.load(net, device=device)
