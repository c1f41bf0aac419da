"""sizes, fit, receptive fields and memory."""

import json

import pytest
import torch
from support.memory import measured

import archdsl


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (["unet"], ["any multiple of 16", "every size from 1 to 512"]),
        (["unet", "--input", "3x250x250"], ["any multiple of 16", "varied together"]),
        (["alexnet"], ["67 or more", "227 to 258 fit the same weights"]),
        (["gpt2"], ["only 1 to 1024"]),
        (["gpt2", "--input", "Ids(128)", "--set", "depth=1"], ["only 1 to 1024"]),
        (["-e", "Seq(8, 4) → PosEmbed(131072)"], ["only 1 to 131072"]),
        (
            ["-e", "[1, 8] → Add(Id, MP(4) → Up(4)) → ChannelsLast → PosEmbed(3001)"],
            ["any multiple of 4, from 4 to 3000"],
        ),
        (["-e", "[1, 3072] → Reshape([1024, _])"], ["any multiple of 1024."]),
        (
            ["-e", "[1, 64] → MP(1000, p=same) → Linear(2)"],
            ["any size", "1 to 1000 fit"],
        ),
        (
            ["-e", "[1, 9] → Add(Id, Conv(1, 3, s=2) → ConvT(1, 3, s=2))"],
            ["any multiple of 2 plus 1, from 3 up"],
        ),
        (
            ["-e", "1×8×8 → Add(Id, MP([2, 4]) → Up([2, 4]))"],
            ["Height: any multiple of 2", "Width: any multiple of 4"],
        ),
        (
            ["-e", "[1, 16000] → Conv(1, k=4000, s=1000) → Linear(1)"],
            ["4000 or more", "16000 to 16999 fit"],
        ),
        (["-e", "[4] → Tanh"], ["only the batch"]),
    ],
)
def test_sizes(run, spec, words):
    text = run("sizes", *spec).stdout
    assert [each for each in words if each not in text] == [], text


def test_the_sizes_of_alexnet_are_those_that_pytorch_runs(run):
    height = json.loads(run("sizes", "alexnet", "--json").stdout)["axes"][0]
    ((first, last),), model = (
        height["same_weights"],
        archdsl.load("alexnet", device="meta"),
    )
    for size in (first, last):
        assert model(torch.empty(1, 3, size, 227, device="meta")).shape == (1, 1000)
    for size in (first - 1, last + 1):
        with pytest.raises(RuntimeError):
            model(torch.empty(1, 3, size, 227, device="meta"))


@pytest.mark.parametrize(
    ("start", "chain"),
    [
        (12, "Seq(4, 5) → Linear(n) → Attention(6) → Linear(2)"),
        (1, "9×4×4 → Conv(9, 1, g=n) → Conv(9 * n, 1)"),
        (3, "[16] → FC(16)^n → Linear(1)"),
        (8, "[4] → FC(n) → FC(1 + 8 * (n % 4))"),
        (5, "[4] → FC(3 * n + 1 + 0 // (n - 10))"),
        (60, "[4] → FC(n - 50)"),
    ],
)
@pytest.mark.parametrize("cost", ["params", "macs"])
def test_fit_finds_what_trying_every_value_does(start, chain, cost):
    text = f"net N(n = {start}) = {chain}"
    reports = {n: archdsl.check(text=text, n=n) for n in range(210)}
    costs = {n: getattr(report, cost) for n, report in reports.items() if report.ok}
    for most in (20, 100, 300, 600):
        best = max((n for n in costs if costs[n] <= most), default=None)
        beyond = min((n for n in costs if best is None or n > best), default=None)
        found = archdsl.fit(reports[start], "n", **{cost: most})
        assert [each and each.value for each in (found.best, found.beyond)] == [
            best,
            beyond,
        ]


def test_fit_finds_values_that_are_far_apart():
    report = archdsl.check(text="net N(n = 3000) = [1] → Linear(n) → Shuffle(1000)")
    assert archdsl.fit(report, "n", params=15_000).best.value == 7000


@pytest.mark.parametrize("start", [1, 4, 64])
@pytest.mark.parametrize("most", [100, 1000])
def test_fit_refuses_a_net_that_shrinks(start, most):
    report = archdsl.check(text=f"net N(r = {start}) = [64] → FC(64 // r) → Linear(64)")
    with pytest.raises(archdsl.UsageError, match="gets smaller"):
        archdsl.fit(report, "r", params=most)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (
            ["unet", "--vary", "width", "--params", "5M"],
            0,
            "width=25: 4,739,452 parameters",
        ),
        (["unet", "--vary", "depth", "--params", "1T"], 0, "No larger value is valid"),
        (["mobilenet_v2", "--vary", "width", "--macs", "150M"], 0, "width=0.57"),
        (["unet", "--vary", "width", "--params", "10"], 1, "No value of width"),
        (["unet", "--vary", "wide", "--params", "5M"], 2, "classes, width and depth"),
        (["unet", "--vary", "width"], 2, "give a budget"),
        (
            [
                "-e",
                "net N(s = 1) = 1×9×9 → Conv(1, 1, s=s)",
                "--vary",
                "s",
                "--macs",
                "99",
            ],
            2,
            "gets smaller",
        ),
        (
            [
                "-e",
                "net N(s = 1) = 1×9×9 → Conv(1, 1, s=s)",
                "--vary",
                "s",
                "--params",
                "99",
            ],
            2,
            "no largest",
        ),
    ],
)
def test_fit(run, arguments, status, words):
    result = run("fit", *arguments)
    assert (result.exit_code, words in result.output) == (status, True), result.output


@pytest.mark.parametrize(
    "chain",
    [
        "Conv(1, 5, s=2) → AP(3, s=2) → Conv(1, 3, d=2)",
        "Add(Conv(1, 3, p=1), Conv(1, 7, p=3)) → AP(2) → Conv(1, 3)",
    ],
)
def test_the_receptive_field_is_where_the_gradient_reaches(run, chain):
    text = f"[1, 99] → {chain}"
    (net,) = json.loads(run("check", "-e", text, "--batch", "1", "--json").stdout)[
        "nets"
    ]
    x = torch.ones(1, 1, 99, requires_grad=True)
    archdsl.load(text=text)(x)[0, 0, 8].backward()
    reached = x.grad.flatten().nonzero()
    assert net["layers"][-1]["receptive_field"] == [reached.max() - reached.min() + 1]


@pytest.mark.parametrize(
    ("net", "overrides"),
    [
        ("lenet5", {}),
        ("resnet18", {"input": (3, 64, 64)}),
        ("unet", {"input": (3, 32, 32), "width": 8}),
    ],
)
def test_memory_is_within_15_percent_of_pytorchs(net, overrides):
    estimate = archdsl.check(net, **overrides).memory(batch=16)
    assert tuple(estimate) == pytest.approx(measured(net, 16, **overrides), rel=0.15)


def test_the_table_with_a_batch(run, snapshot):
    assert run("check", "lenet5", "--batch", "64").stdout == snapshot
