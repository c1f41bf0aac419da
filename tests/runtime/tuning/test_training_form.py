import copy
import pickle

import pytest
import torch
from support.oracle import perturb
from support.transforms import TRANSFORMS, assert_same_under

import archdsl
from archdsl.runtime.examples import relative_error
from archdsl.runtime.tuning import choices
from archdsl.runtime.tuning.cpu import trainable

TEXT = """3×16×16 → Conv(16, 3, p=1) → LRN → Res(Conv(16, 3, p=1, bias=false) → BN → Tanh)
    → ConvT(16, 2, s=2) → MP(4) → Tokens → Attention(2) → GAP → FC(32) → Linear(4)"""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def always_the_last_way(monkeypatch):
    """So that the special kernels are tested even where they are not the fastest."""
    monkeypatch.setattr(
        choices.Choices,
        "fastest",
        lambda self, job, ways, *_: ("", list(ways.values())[-1]()),
    )
    monkeypatch.setattr(trainable, "_MANY_WEIGHTS", 300)


@pytest.fixture
def model():
    return perturb(archdsl.load(text=TEXT))


def assert_same_gradients(model, reference):
    largest = max(each.grad.abs().max() for each in reference.parameters())
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        torch.testing.assert_close(
            ours.grad, theirs.grad, rtol=1e-3, atol=1e-5 * largest.item()
        )


@pytest.mark.parametrize("device", DEVICES)
def test_it_shares_the_state_and_gives_the_same_gradients_and_statistics(model, device):
    reference = copy.deepcopy(model.to(device))
    fast = archdsl.optimize(model, batch=4, training=True)
    ours, theirs = (each.state_dict(keep_vars=True) for each in (fast, model))
    assert list(ours) == list(theirs)
    assert all(ours[name] is theirs[name] for name in ours)
    x = torch.randn(4, 3, 16, 16, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for each in (fast, reference):
            each(x).square().sum().backward()
    assert_same_gradients(model, reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert type(model.conv2) is torch.nn.Conv2d


def test_a_gradient_penalty_works(model):
    reference = copy.deepcopy(model)
    x = torch.randn(2, 3, 16, 16, requires_grad=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        for each in (archdsl.optimize(model, training=True), reference):
            y = each(x).sum()
            (
                y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()
            ).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.filterwarnings("ignore")
def test_it_can_be_traced_and_transformed(model, name):
    fast = archdsl.optimize(model.eval(), batch=2, training=True)
    assert_same_under(name, fast, model, (2, 3, 16, 16))


def test_gradients_for_each_sample(model):
    def per_sample(net):
        def loss(weights, sample):
            return torch.func.functional_call(net, weights, sample[None]).square().sum()

        weights = dict(net.named_parameters())
        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, x)

    x = torch.randn(3, 3, 16, 16)
    fast = archdsl.optimize(model.eval(), training=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(per_sample(fast), per_sample(model))


@pytest.mark.parametrize("value", [-9999, 1e9, torch.nan])
def test_an_outlier_that_the_loss_ignores_spoils_no_more_than_in_the_plain_model(value):
    model = archdsl.load(text="16×12×12 → CNN(16, 3, p=1) → Conv(16, 3, p=1)")
    reference = copy.deepcopy(model)
    x, known = torch.rand(2, 16, 12, 12), torch.ones(12, 12, dtype=torch.bool)
    x[0, :, 5, 5], known[3:8, 3:8] = value, False
    results = []
    for net in (archdsl.optimize(model, training=True), reference):
        y = net(x)[..., known]
        results.append([y, *torch.autograd.grad(y.square().sum(), net.parameters())])
    assert max(map(relative_error, *results)) < 1e-4


def test_autocast_hooks_other_sizes_and_pickles(model):
    seen = []
    handle = model.conv2.register_forward_hook(lambda _, __, y: seen.append(y.dtype))
    fast = archdsl.optimize(model, training=True)
    with torch.autocast("cpu", torch.bfloat16):
        fast(torch.randn(2, 3, 16, 16)).sum().backward()
    assert seen == [torch.bfloat16]
    assert model.conv2.weight.grad.dtype == torch.float32
    handle.remove()
    x = torch.randn(3, 3, 10, 22)
    revived = pickle.loads(pickle.dumps(archdsl.optimize(model, training=True)))
    assert relative_error(revived.eval()(x).detach(), model.eval()(x).detach()) < 1e-4


def test_two_ddp_processes_stay_equal(tmp_path, python):
    store = (tmp_path / "store").as_uri()
    (tmp_path / "ddp.py").write_text(
        f"""if True:
        import gc, torch, torch.distributed as dist, archdsl
        # Imported later, its default arguments would keep the process group alive.
        import torch.distributed.nn
        from archdsl.runtime.tuning.choices import Choices

        def work(rank):
            Choices.fastest = lambda self, job, ways, *_: ("", list(ways.values())[-1]())
            torch.set_num_threads(1)
            torch.manual_seed(rank)
            dist.init_process_group("gloo", init_method={store!r}, rank=rank, world_size=2)
            model = archdsl.load(text={TEXT!r})
            wrapped = torch.nn.parallel.DistributedDataParallel(archdsl.optimize(model, 2, training=True))
            optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
            start = model.conv2.weight.detach().clone()
            for _ in range(2):
                wrapped(torch.randn(2, 3, 16, 16)).square().mean().backward()
                optimiser.step()
            assert not torch.equal(start, model.conv2.weight)
            total = sum(each.double().sum().item() for each in model.parameters())
            # In one piece, or the two processes' lines may run together.
            print(f"{{total}} ", flush=True)
            # Gloo's threads end with the group. One that outlives Python aborts the process.
            del wrapped
            gc.collect()
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)""",
        "utf-8",
    )
    first, second = python("ddp.py", GLOO_SOCKET_IFNAME="lo").split()
    assert first == second
