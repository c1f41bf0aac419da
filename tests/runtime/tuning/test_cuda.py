"""What `load` and `optimize` do on CUDA. Tests without the `cuda` mark use fake tensors or a stand-in."""

import copy
import gc
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support.oracle import perturb
from torch._subclasses import FakeTensorMode

import archdsl
from archdsl.runtime import building, examples
from archdsl.runtime.examples import relative_error
from archdsl.runtime.tuning import cuda, inference, training
from archdsl.runtime.tuning.layout import channels_last_devices
from archdsl.runtime.tuning.program import program_of
from archdsl.runtime.tuning.runner import as_module

TEXT = (
    "3×16×16 → CNN(8, 3, p=1) → LRN → AP(3, s=1, p={}) → CNN(8, 3) → FC(64) → Linear(4)"
)
SHAPE = (2, 3, 16, 16)
GIB = 1 << 30


def pretend_a_gpu(monkeypatch, free, reserved=0, allocated=0):
    for name, value in {
        "mem_get_info": (free, 80 * GIB),
        "memory_reserved": reserved,
        "memory_allocated": allocated,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    monkeypatch.setattr(building, "usable_device", torch.device)


def test_the_weights_must_fit_in_what_is_free(monkeypatch):
    pretend_a_gpu(monkeypatch, free=GIB, reserved=3 * GIB, allocated=2 * GIB)
    text = "[2^15] → Linear(2^15, bias=false)"
    with pytest.raises(archdsl.DeviceError, match=r"4\.0 GiB.*cuda has 2\.0 GiB free"):
        archdsl.load(text=text, device="cuda")
    memory = SimpleNamespace(available=GIB, free=GIB // 2)
    monkeypatch.setattr(building.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(building.psutil, "swap_memory", lambda: memory)
    with pytest.raises(archdsl.DeviceError, match=r"cpu has 1\.5 GiB free"):
        archdsl.load(text=text, device="cpu")


@pytest.mark.parametrize("padding", [0, 1])
def test_both_forms_keep_every_tensor_on_the_device(padding, monkeypatch):
    pretend_a_gpu(monkeypatch, free=GIB)
    # `Module.to` swaps fake parameters, which their mode does not allow.
    monkeypatch.setattr(
        torch.utils, "swap_tensors", lambda old, new: setattr(old, "data", new)
    )
    with FakeTensorMode(), torch.no_grad():
        model = archdsl.load(text=TEXT.format(padding), device="cuda")
        origin = building.origin_of(model)
        (x,) = examples.example_inputs(origin.graph, 2, *examples.placement(model))
        trainable = archdsl.optimize(model, training=True)
        program = program_of(model, origin)
        inference._rewrite(program, None, model, (x,), torch.float32)
        for net in (trainable, as_module(program)):
            tensors = [*net.parameters(), *net.buffers(), net(x)]
            assert {each.device.type for each in tensors} == {"cuda"}
        assert model.conv2.weight.is_contiguous() == bool(padding)


def test_channels_last_is_kept_from_devices_that_get_it_wrong():
    unpadded, padded = (archdsl.load(text=TEXT.format(each)) for each in (0, 1))
    assert channels_last_devices(unpadded) == {"cpu", "cuda"}
    assert channels_last_devices(padded) == {"cpu"}
    x = torch.randn(SHAPE)
    assert training._to_channels_last({"cuda"}, padded, (x,)) is None
    assert not training._to_channels_last({"cpu"}, padded, (x,))[0].is_contiguous()


def sound(module, inputs):
    return lambda others: module(*others)


def stale(module, inputs):
    return lambda others: module(*inputs)


def uncapturable(module, inputs):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (sound, "Runs on a CUDA graph"),
        (stale, "Left out: the CUDA graph, which is off by"),
        (uncapturable, "Left out: the CUDA graph, which raised RuntimeError"),
    ],
)
def test_only_a_graph_that_gives_the_results_is_kept(graph, words, monkeypatch):
    fast = archdsl.optimize(archdsl.load(text="[8] → Linear(4)"))
    fast.shortcut = None
    monkeypatch.setattr(cuda, "CapturedGraph", graph)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    inference._capture(fast, (torch.randn(2, 8),))
    assert words in str(fast.tuning)
    assert (fast.shortcut is not None) == (graph is sound)


@pytest.fixture
def model():
    return perturb(archdsl.load(text=TEXT.format(1))).eval().cuda()


def assert_captured_and_right(fast, model):
    assert fast.tuning.engine == "a CUDA graph"
    x = torch.randn(SHAPE, device="cuda")
    assert relative_error(fast(x), model(x)) < 0.01
    with examples.comparable():
        assert relative_error(fast(x), model(x)) < 1e-4


@pytest.mark.cuda
def test_a_graph_captured_in_inference_mode_works_outside_it(model):
    with torch.inference_mode():
        fast = archdsl.optimize(model, batch=2)
    assert_captured_and_right(fast, model)


@pytest.mark.cuda
def test_capture_and_another_threads_work_leave_each_other_alone(model):
    done, errors = threading.Event(), []

    def pin():
        while not done.is_set():
            try:
                torch.empty(1 << 20).pin_memory()
            except RuntimeError as error:
                errors.append(error)

    thread = threading.Thread(target=pin)
    thread.start()
    try:
        fast = archdsl.optimize(model, batch=2)
    finally:
        done.set()
        thread.join()
    assert not errors
    assert_captured_and_right(fast, model)


@pytest.mark.cuda
def test_a_graph_outlives_others_that_were_captured_on_its_stream(model):
    fast = archdsl.optimize(model, batch=2)
    # PyTorch hands out 32 streams in turn.
    for _ in range(33):
        archdsl.optimize(model, batch=2)
    gc.collect()
    torch.cuda.empty_cache()
    assert_captured_and_right(fast, model)


@pytest.mark.cuda
def test_a_layer_that_cannot_be_captured_runs_without_a_graph(model):
    class Synchronising(torch.nn.Module):
        def forward(self, x):
            return x / (1 + x.abs().max().item())

    model.lrn1 = Synchronising()
    fast, x = archdsl.optimize(model, batch=2), torch.randn(SHAPE, device="cuda")
    assert "Left out: the CUDA graph" in str(fast.tuning)
    assert relative_error(fast(x), model(x)) < 0.01


@pytest.mark.cuda
@pytest.mark.parametrize("training", [False, True])
def test_a_padded_average_pool_gets_the_cpus_gradients(model, training):
    x = torch.randn(SHAPE, requires_grad=True)
    on_cpu, fast = (
        copy.deepcopy(model).cpu(),
        archdsl.optimize(model, training=training),
    )
    found, expected = (
        torch.autograd.grad(y.sum(), x)[0] for y in (fast(x.cuda()), on_cpu(x))
    )
    assert relative_error(found, expected) < 0.01
