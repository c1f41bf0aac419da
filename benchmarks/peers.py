"""Hand-written models, and the engines that archdsl is compared with."""

import sys
from functools import partial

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


def export(model, inputs, path):
    """With a free batch size, which `engines` fixes again."""
    shapes = [{0: "batch"}] * len(inputs)
    torch.onnx.export(model, inputs, path, dynamic_shapes=shapes, verbose=False)


def engines(model, inputs, onnx, precisions=("f32",)):
    """ONNX Runtime on a file from `export`, and OpenVINO through its own converter, on PyTorch's threads.

    An engine that cannot run the model is left out.
    """
    import onnxruntime

    threads, arrays = torch.get_num_threads(), [x.numpy() for x in inputs]
    engine = optional("engine")

    def onnx_runtime():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_free_dimension_override_by_name("batch", len(inputs[0]))
        session = onnxruntime.InferenceSession(onnx, options)
        named = {x.name: each for x, each in zip(session.get_inputs(), arrays)}
        return lambda: session.run(None, named)

    def openvino(precision):
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": precision,
        }
        compiled = engine.ov.Core().compile_model(
            engine.converted(model, inputs), "CPU", settings
        )
        request = compiled.create_infer_request()
        return lambda: request.infer(arrays, share_inputs=True)

    makers = {"ONNX Runtime": onnx_runtime} | {
        "OpenVINO" + f" {each}" * (each != "f32"): partial(openvino, each)
        for each in precisions
    }
    found = {}
    for name, make in makers.items():
        try:
            run = make()
            run()
            found[name] = run
        except Exception as error:  # noqa: BLE001
            print(f"{name} fails: {str(error)[:200]}", file=sys.stderr)
    return found


def pair(net, device):
    """The hand-written model and archdsl's."""
    return hand_written(net).to(device), archdsl.load(net, device=device)
