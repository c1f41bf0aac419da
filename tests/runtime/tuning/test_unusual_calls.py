"""An optimised model answers as the plain one does, whichever kernels it has chosen."""

import copy
import pickle
import sys

import pytest
import torch
from support.kernels import force
from support.oracle import perturb
from support.transforms import TRANSFORMS, assert_same_under
from torch import nn

import archdsl
from archdsl.runtime.examples import relative_error
from archdsl.runtime.tuning.cpu.tuner import Kernels

CLASSIFIER = """16×12×12 → CNN(16, 3, p=1) → LRN → Conv(16, 3, p=1) → BN → ReLU6 → MP(2)
    → Tokens → Attention(2) → GAP → FC(8) → Linear(4)"""
SHAPE = (2, 16, 12, 12)
KERNELS = ["oneDNN", "Winograd", "paired products", "OpenVINO"]


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    """Is chosen wherever it applies, even if it is not the fastest."""
    force(monkeypatch, request.param, "Numba")
    return request.param


def both(text=CLASSIFIER):
    plain = perturb(archdsl.load(text=text)).eval()
    return archdsl.optimize(plain, batch=2), plain


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_ordinary_inputs_reach_the_kernels(kernel, photograph, monkeypatch):
    fast, plain = both(
        "3×24×24 → CNN(16, 3) → CNN(16, 3) → MP(2) → GAP → FC(8) → Linear(4)"
    )
    assert kernel in str(fast.tuning)
    monkeypatch.setattr(fast.program, "forward", None)
    image = photograph[..., ::9, ::9][..., :24, :24].expand(2, -1, -1, -1)
    sparse = (image > 1.5).float()
    for x in (image, (image + 2.2) * 52, 65535 * sparse, sparse, 0 * image):
        assert relative_error(fast(x), plain(x)) < 1e-4


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, -1e25])
def test_a_sample_gives_nan_where_the_plain_model_does(kernel, value):
    fast, plain = both()
    for batch in (2, 3):
        x = torch.randn(batch, *SHAPE[1:])
        x[1, 3, 5, 5] = value
        assert_same(fast(x), plain(x))


def test_nan_in_a_second_input(kernel):
    fast, plain = both("Inputs(a=[8], b=[8]) → Concat(Id, b) → FC(8) → Linear(2)")
    a, b = torch.randn(2, 2, 8)
    b[0, 0] = torch.nan
    assert_same(fast(a, b=b), plain(a, b))


@pytest.mark.parametrize("value", [-9999, 65535, 1e9, -3.4e38])
def test_a_no_data_pixel_leaves_its_neighbours_alone(kernel, value):
    fast, plain = both("16×12×12 → CNN(16, 3, p=1) → CNN(16, 3, p=1) → Conv(2, 1)")
    x, outside = torch.rand(SHAPE), torch.ones(12, 12, dtype=torch.bool)
    x[0, :, 6, 6], outside[4:9, 4:9] = value, False
    assert relative_error(fast(x)[..., outside], plain(x)[..., outside]) < 1e-4


class Root(nn.Module):
    def forward(self, x):
        return (x + 10).sqrt()


def with_a_layer_of_the_users(model):
    model.first = Root()


@pytest.mark.parametrize(
    ("start", "change", "value"),
    [
        ("Exp", None, 100),
        ("(Mul(Id, Id))^3", None, 1e5),
        ("first: LN", with_a_layer_of_the_users, -20),
    ],
)
def test_nan_that_arises_inside_the_net_comes_out(kernel, start, change, value):
    plain = archdsl.load(text=f"16×6×6 → {start} → CNN(16, 3) → FC(8) → Linear(4)")
    if change:
        change(plain)
    fast, x = archdsl.optimize(plain, batch=2), torch.rand(2, 16, 6, 6)
    x[0, :, 3, 3] = value
    assert plain(x)[0].isnan().all()
    assert_same(fast(x), plain(x))


def test_nan_in_a_weight_that_few_inputs_reach_comes_out(kernel):
    plain = archdsl.load(text="Ids(3) → table: Embed(999, 8) → Linear(8) → ReLU")
    plain.table.weight.data[7] = torch.nan
    ids = torch.tensor([[1, 7, 2]])
    assert_same(archdsl.optimize(plain)(ids), plain(ids))


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("kernel", ["oneDNN", "OpenVINO"], indirect=True)
@pytest.mark.filterwarnings("ignore")
def test_it_can_be_traced_and_transformed(kernel, name):
    assert_same_under(name, *both(), SHAPE)


def test_under_autocast_it_gives_the_plain_models_dtype(kernel):
    (fast, plain), x = both(), torch.randn(SHAPE)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = fast(x), plain(x)
        assert archdsl.optimize(plain).tuning.error < 1e-5
    assert found.dtype is expected.dtype is torch.bfloat16
    assert relative_error(found, expected) < 0.05


def test_one_made_in_inference_mode_works_outside_it(kernel):
    with torch.inference_mode():
        fast, _ = both()
    x = torch.randn(SHAPE, requires_grad=True)
    y = fast(x)
    y.sum().backward()
    assert x.grad.any()
    assert_same(fast(x.detach()), y)


def test_copies_run_on_the_kernels_and_keep_the_guard(kernel, monkeypatch):
    (fast, plain), x = both(), torch.randn(SHAPE)
    calls, call = [], Kernels.__call__
    monkeypatch.setattr(Kernels, "__call__", lambda *a: calls.append(a) or call(*a))
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert twin.tuning.engine == "PyTorch"
        assert_same(twin(x), plain(x))
        assert twin(x * torch.nan).isnan().all()
    assert len(calls) == 2


def test_without_a_batch_axis_it_works_or_says_so(kernel):
    for text, shapes in [
        ("16×8×8 → CNN(16, 3, p=1) → MP(2)", [(16, 8, 8), (0, 16, 8, 8)]),
        ("[8] → FC(8) → Linear(2)", [(8,), (2, 5, 8), (0, 8)]),
    ]:
        fast, plain = both(text)
        for x in map(torch.randn, shapes):
            assert_same(fast(x), plain(x))
    with pytest.raises(archdsl.UsageError, match=r"\[batch, 16, 12, 12\].*x\[None\]"):
        both()[0](torch.randn(SHAPE[1:]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8])
def test_a_dtype_that_the_plain_model_refuses_is_refused(kernel, dtype):
    for net in both():
        with pytest.raises(RuntimeError, match="type"):
            net(torch.ones(SHAPE, dtype=dtype))


def test_an_output_is_not_changed_by_the_next_call(kernel):
    (fast, plain), (x, other) = both(), torch.randn(2, *SHAPE)
    y = fast(x)
    fast(other)
    assert_same(y, plain(x))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_it_works_in_a_forked_worker_whether_optimised_before_or_in_it(python):
    script = f"""if True:
        import os, signal, archdsl, torch
        from archdsl.runtime.tuning.choices import Choices

        Choices.fastest = lambda self, job, ways, *_, **__: ("", list(ways.values())[-1]())
        plain = archdsl.load(text={CLASSIFIER!r}).eval()
        fast, trainable = (archdsl.optimize(plain, 2, training=each) for each in (False, True))
        x = torch.randn{SHAPE}
        fast(x), fast(x[:1]), trainable(x)

        def work(_):
            nets = fast, trainable, archdsl.optimize(plain, 2)
            return [torch.allclose(net(v), plain(v), atol=1e-4) for net in nets for v in (x, x[:1])]

        print(*next(iter(torch.utils.data.DataLoader(
            [0], collate_fn=work, num_workers=1, timeout=60, multiprocessing_context="fork"
        ))), flush=True)
        # A server's worker ends as Python does, which frees what the loader's would not.
        if os.fork():
            print(os.wait()[1] == 0)
        else:
            signal.alarm(60)"""
    assert python("-c", script, OMP_NUM_THREADS="2").split() == ["True"] * 7
