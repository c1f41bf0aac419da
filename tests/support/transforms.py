"""The ways in which PyTorch runs a model other than by calling it."""

import io

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from archdsl.runtime.examples import relative_error


def traced(net, x, other):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(net, other), file)
    file.seek(0)
    return torch.jit.load(file)(x)


def backward(net, x, _):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(net(x).square().sum() + x.sum() / 1e6, x)[0]


def dual(net, x, other):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net(forward_ad.make_dual(x, other))).tangent


def other_weights(net, x, _):
    last = [name for name, each in net.named_parameters() if each.dim() == 2][-1]
    return torch.func.functional_call(net, {last: -net.get_parameter(last)}, x)


def compiled(net, x, _):
    torch.compiler.reset()
    return torch.compile(net, backend="eager", fullgraph=True)(x)


TRANSFORMS = {
    "make_fx": lambda net, x, other: make_fx(lambda v: net(v))(other)(x),
    "export": lambda net, x, other: torch.export.export(net, (other,)).module()(x),
    "compile": compiled,
    "backward": backward,
    "dual": dual,
    "grad": lambda net, x, _: torch.func.grad(lambda v: net(v).square().sum())(x),
    "jvp": lambda net, x, other: torch.func.jvp(net, (x,), (other,))[1],
    "vmap": lambda net, x, other: torch.vmap(net)(torch.stack([x, other])),
    "jacobian": lambda net, x, _: torch.autograd.functional.jacobian(
        net, x, vectorize=True
    ),
    "other_weights": other_weights,
}
if hasattr(torch.jit, "trace"):
    TRANSFORMS["trace"] = traced


def assert_same_under(name, fast, plain, shape):
    x, other = torch.randn(2, *shape)
    # The fused attention lacks some derivatives.
    with sdpa_kernel(SDPBackend.MATH):
        found, expected = (TRANSFORMS[name](net, x, other) for net in (fast, plain))
    assert relative_error(found, expected) < 1e-4
