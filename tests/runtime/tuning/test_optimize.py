import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.kernels import force
from support.oracle import inputs_for, perturb
from torch import nn

import archdsl
from archdsl import cache
from archdsl.runtime.examples import relative_error, results
from archdsl.runtime.tuning.cpu import onednn

SMALL = """3×16×16 → Conv(8, 3, p=1) → BN → ReLU → LRN → MP(2)
    → body: (Res(Conv(8, 3, p=1, bias=false) → BN) → ReLU) → GAP → DO → fc: Linear(4)"""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture
def model():
    return perturb(archdsl.load(text=SMALL)).eval()


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_same(fast, plain, *inputs):
    with torch.no_grad():
        errors = list(
            map(relative_error, results(fast(*inputs)), results(plain(*inputs)))
        )
    assert max(errors) <= 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("net", ["alexnet", "resnet18", "lenet5"])
def test_outputs_match_the_plain_model(net, device):
    plain = perturb(archdsl.load(net)).eval().to(device)
    (x,) = inputs_for(archdsl.check(net), device=device)
    assert_same(archdsl.optimize(plain, batch=2), plain, 50 * x)


@pytest.mark.parametrize(
    "text",
    [
        "2×8×8 → a: Conv(4, 1) → BN → Add(Id, a)",
        "2×8×8 → a: Conv(2, 1) → BN → Reuse(a) → BN(affine=false) → ConvT(4, 2, g=2) → BN → ConvT(2, 2) → BN",
        "2×8×8 → Conv(4, 2, s=2, p=same) → BN(track_running_stats=false) → LRN(2, beta=0.5) → Linear(4) → BN",
        "Seq(4, 4) → Linear(4) → BN → Attention(2) → Outputs(all=DO, first=Select(0))",
        "net N(k = 3) = 16×8×8 → Conv(16, k, p=same) → BN → Conv(16, k + 1, p=same) → GSP",
        "Inputs(a=[2, 9], b=[2, 9]) → Add(Conv(2, 1) → BN, b)",
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_rewrites_apply_only_where_they_are_right(text):
    plain = perturb(archdsl.load(text=text)).eval()
    assert_same(
        archdsl.optimize(plain), plain, *inputs_for(archdsl.check(text=text), batch=3)
    )


def test_norms_and_dropout_are_gone(model):
    left = {type(module) for module in archdsl.optimize(model).modules()}
    assert not left & {nn.BatchNorm2d, nn.Dropout, type(model.lrn1)}


@pytest.mark.parametrize("device", DEVICES)
def test_other_batches_sizes_and_layouts_are_right_too(model, device):
    fast = archdsl.optimize(model.to(device), batch=2)
    x = torch.randn(2, 3, 16, 16, device=device)
    for other in (
        x,
        x[:1],
        x.contiguous(memory_format=torch.channels_last),
        x.mT,
        torch.randn(3, 3, 21, 10, device=device),
    ):
        assert_same(fast, model, other)


@pytest.mark.parametrize("device", DEVICES)
def test_outputs_are_not_overwritten_even_by_other_threads(model, device):
    fast = archdsl.optimize(model.to(device), batch=2)
    inputs = torch.randn(16, 2, 3, 16, 16, device=device)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(fast, inputs))
    assert (
        relative_error(torch.cat(outputs), model(inputs.flatten(0, 1)).detach()) <= 1e-4
    )


def test_it_is_a_snapshot_that_cannot_be_trained(model):
    before = copy.deepcopy(model.train().state_dict())
    fast = archdsl.optimize(model)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    x = torch.randn(1, 3, 16, 16)
    y = fast(x)
    nn.init.zeros_(model.fc.weight)
    assert torch.equal(fast(x), y)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fast))(x), y)
    with pytest.raises(archdsl.UsageError, match="snapshot for inference"):
        fast.train()


def test_a_removed_pool_is_honoured(model):
    model.pool1 = nn.Identity()
    assert_same(archdsl.optimize(model), model, torch.randn(1, 3, 16, 16))


def test_a_replaced_layer_is_honoured(model):
    model.fc, model.bn1 = nn.Sequential(nn.Linear(8, 7), nn.Tanh()), nn.GroupNorm(2, 8)
    assert_same(archdsl.optimize(model), model, torch.randn(2, 3, 16, 16))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda model: model.body.append(nn.Tanh()),
            "body.2 is not as the spec built it",
        ),
        (
            lambda model: setattr(model, "body", nn.Identity()),
            "is not as the spec built it",
        ),
        (
            lambda model: model.conv1.register_forward_hook(lambda *_: None),
            "conv1 has a hook",
        ),
    ],
)
def test_other_changes_are_refused(model, change, words):
    change(model)
    with pytest.raises(archdsl.UsageError, match=words):
        archdsl.optimize(model)


def test_a_model_from_elsewhere_is_refused():
    with pytest.raises(archdsl.UsageError, match="archdsl.load"):
        archdsl.optimize(nn.Linear(2, 2))


@pytest.mark.download
def test_published_weights_give_timms_logits_on_a_photograph(from_hub, photograph):
    import timm

    fast = archdsl.optimize(
        archdsl.load("resnet50", weights=from_hub("timm/resnet50.a1_in1k")).eval()
    )
    assert_same(
        fast, timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), photograph
    )


def test_lower_precision_only_when_asked_and_with_its_error(model):
    x = torch.randn(2, 3, 16, 16)
    assert archdsl.optimize(model).tuning.error < 1e-5
    half = archdsl.optimize(model, batch=2, dtype=torch.bfloat16)
    assert 1e-5 < half.tuning.error < 0.05
    for each in (x, x[:1]):
        assert half(each).dtype == torch.float32
        assert relative_error(half(each), model(each).detach()) < 0.05


def test_too_large_an_error_in_bfloat16_is_refused():
    model = archdsl.load(text="[64] → Affine(1, 100) → Affine(1, -100)")
    with pytest.raises(
        archdsl.UsageError, match=r"off by 0\.[01].*needs more precision"
    ):
        archdsl.optimize(model, dtype=torch.bfloat16)


def test_a_kernel_that_raises_is_named(model, monkeypatch, tmp_path):
    def fail(self):
        raise RuntimeError("no such primitive")

    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(onednn.Packed, "prepare", fail)
    assert "Left out: oneDNN, which raised RuntimeError: no such primitive." in str(
        archdsl.optimize(model).tuning
    )


def test_the_count_of_threads_is_left_alone(python):
    script = """if True:
        import archdsl, torch
        torch.set_num_threads(1)
        archdsl.optimize(archdsl.load(text="16×8×8 → MP(2) → Linear(4)"))
        print(torch.get_num_threads())"""
    assert python("-c", script, NUMBA_NUM_THREADS="3") == "1\n"


def test_it_checks_itself_before_returning(model, monkeypatch):
    monkeypatch.setattr(type(model.lrn1), "forward", lambda self, x: 2 * x)
    with pytest.raises(archdsl.UsageError, match="is off by"):
        archdsl.optimize(model)


def test_the_snapshot_cannot_be_changed_behind_its_kernels(model):
    fast = archdsl.optimize(model).cpu().float()
    for change in (fast.double, lambda: fast.load_state_dict(fast.state_dict())):
        with pytest.raises(archdsl.UsageError):
            change()


def test_without_the_extra_it_works_and_says_what_it_left_out(python):
    script = f"""if True:
        import sys, archdsl
        sys.modules.update(numba=None, openvino=None)
        print(archdsl.optimize(archdsl.load(text={SMALL!r})).tuning)"""
    assert (
        "Left out: archdsl's own kernels (numba) and the OpenVINO engine (openvino)"
        in python("-c", script)
    )


def test_bench(run):
    text = run(
        "bench", "lenet5", "--batch", "2", "--profile", "--seconds", "0.05"
    ).stdout
    assert all(
        words in text for words in ["plain", "optimised", "conv2", "Relative error"]
    )


@pytest.mark.parametrize("kernel", ["paired products", "OpenVINO"])
@pytest.mark.parametrize("kind", ["spec", "reads sizes", "module"])
def test_a_size_that_keeps_coming_gets_its_own_kernels(
    kernel, kind, monkeypatch, caplog
):
    force(monkeypatch, kernel)
    text = SMALL.replace(
        "GAP", "t: Id → (t / t.shape[1]) → GAP" if kind == "reads sizes" else "GAP"
    )
    plain = perturb(archdsl.load(text=text)).eval()
    fast = (
        archdsl.optimize(nn.Sequential(plain), input=(3, 16, 16))
        if kind == "module"
        else archdsl.optimize(plain)
    )
    x, state = torch.randn(3, 3, 20, 12), torch.get_rng_state()
    with torch.inference_mode():
        for _ in range(3):
            assert_same(fast, plain, x)
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr(fast.program, "forward", None)
    monkeypatch.setattr(fast.shortcut, "first", None)
    assert_same(fast, plain, -x)
    assert not [each for each in caplog.records if each.name == "archdsl"]


def test_it_tunes_for_a_few_sizes_only_and_for_none_that_is_wrong(model, monkeypatch):
    force(monkeypatch)
    fast = archdsl.optimize(model)
    for _ in range(4):
        with pytest.raises(RuntimeError, match="channels"):
            fast(torch.randn(1, 2, 16, 16))
    for batch in [2, 3] * 3 + sorted([4, 5, 6, 7, 8] * 3):
        assert_same(fast, model, torch.randn(batch, 3, 16, 16))
    tuned = [sizes[0][0] for sizes, kernels in fast.shortcut._tuned.items() if kernels]
    assert tuned == [1, 4, 5, 6, 7]
