"""Where maps may be laid out channels-last, which makes convolutions faster."""

from torch import nn


def channels_last_devices(model: nn.Module) -> set[str]:
    """The kinds of device on which PyTorch gets this model's gradients right in that layout.

    On CUDA some releases are wrong for padded average pools (pytorch/pytorch#188344).
    On MPS pools and batch norms are (pytorch/pytorch#175190 and #175189).
    """
    pads = any(
        isinstance(layer, nn.AvgPool2d) and layer.padding not in (0, (0, 0))
        for layer in model.modules()
    )
    return {"cpu"} if pads else {"cpu", "cuda"}
