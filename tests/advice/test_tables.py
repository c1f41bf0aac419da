"""compare, show and list, tables to paste, and whether a net will fit."""

import csv
import json

import pytest
import torch
from support.memory import measured

import archdsl
from archdsl.analysis.formats import Table
from archdsl.runtime.stepping.state import History

SMALL_LLAMA = {
    "vocab": 500,
    "width": 64,
    "depth": 2,
    "hidden": 128,
    "heads": 4,
    "kv_heads": 2,
}


def test_compare_gives_a_row_for_each_net_and_setting(run):
    found = run(
        "compare", "lenet5", "resnet18", "--sweep", "classes=10,26", "--json"
    ).stdout
    rows = [(x["name"], x["setting"], x["params"]) for x in json.loads(found)["nets"]]
    assert rows == [
        (net, {"classes": n}, archdsl.check(net, classes=n).params)
        for net in ("lenet5", "resnet18")
        for n in (10, 26)
    ]


def test_a_sweep_takes_lists_and_inputs_and_keeps_going_past_a_fault(run):
    text = "net N(sizes = [2]) = 1×8×8 → Conv(2, 5) → [FC(n) for n in sizes]"
    sweeps = "--sweep", "sizes=[3, 4],[5]", "--sweep", "input=1x5x5,1x2x2"
    result = run("compare", "-e", text, *sweeps, "--format", "csv")
    _, *rows = csv.reader(result.stdout.splitlines())
    assert [(row[1], row[-2]) for row in rows] == [
        ("[3, 4]", "77"),
        ("[3, 4]", "–"),
        ("[5]", "67"),
        ("[5]", "–"),
    ]
    assert (result.exit_code, "too-small" in result.stderr) == (1, True)


def test_check_in_each_format(run):
    arguments = "check", "-e", "[2000] → my_fc: Linear(3)", "--format"
    assert run(*arguments, "csv").stdout.splitlines()[2] == "my_fc,Linear,3,3,6003,6000"
    assert run(*arguments, "markdown").stdout.splitlines()[1:4:2] == [
        "| --- | --- | --- | --- | --: | --: |",
        "| my_fc | Linear | 3 | 3 | 6,003 | 6,000 |",
    ]
    assert (
        r"my\_fc & Linear & 3 & 3 & 6,003 & 6,000 \\" in run(*arguments, "latex").stdout
    )


def test_names_stay_text():
    table = Table([["Net"], ["=cmd|' /C calc'!A0"], ["  <b>_x_</b>|\\input{a}%\n"]], 1)
    assert table.written("csv").splitlines()[1].startswith("'=cmd")
    assert (
        table.written("markdown").splitlines()[3]
        == r"| &emsp;\<b\>\_x\_\</b\>\|\\input{a}% |"
    )
    assert r"$|$\textbackslash{}input\{a\}\% \\" in table.written("latex")


def test_diff_sets_each_side(run):
    both = run(
        "diff", "lenet5", "lenet5", "--set-a", "classes=3", "--set-b", "classes=4"
    ).stdout
    assert (
        both
        == run("diff", "lenet5", "--set", "classes=3", "--set-b", "classes=4").stdout
    )
    assert "+85" in both


def test_show_prints_a_spec_that_checks_alike(run):
    assert archdsl.check(text=run("show", "lenet5").stdout).params == 61_706


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [("float32", "sgd"), ("float32", "momentum"), ("bfloat16", "adamw")],
)
@pytest.mark.parametrize(
    ("net", "overrides"),
    [
        ("resnet18", {"input": (3, 32, 32)}),
        ("llama", {"input": "Ids(64)", **SMALL_LLAMA}),
    ],
)
def test_memory_follows_the_dtype_and_the_optimizer(net, overrides, dtype, optimizer):
    estimate = archdsl.check(net, **overrides).memory(4, dtype, optimizer)
    weights, _, training = measured(net, 4, dtype, optimizer, **overrides)
    assert estimate.weights == pytest.approx(weights, rel=0.001)
    assert estimate.training == pytest.approx(training, rel=0.1)


@pytest.mark.parametrize(
    "net",
    [
        {"spec": "llama", "input": "Ids(20)", **SMALL_LLAMA},
        {"spec": "mistral", "input": "Ids(20)", "window": 8, **SMALL_LLAMA},
        {
            "text": """net N = Seq(20, 6) → (softmax(q @ k.T if i[:, none] >= i[none] else -inf) @ v)
                where (q, k, v) = split(x → Linear(12), 3), i = arange(20)"""
        },
    ],
)
def test_the_cache_is_what_the_stepwise_form_reads(net, monkeypatch):
    read, call = {}, History.__call__
    monkeypatch.setattr(
        History,
        "__call__",
        lambda self, x: read.__setitem__(self, y := call(self, x)) or y,
    )
    report, step = archdsl.check(**net), archdsl.stepwise(archdsl.load(**net), 20)
    x = torch.randn(3, 20, 6) if "text" in net else torch.zeros(3, 20, dtype=torch.long)
    step(x[:, :1])
    assert 3 * report.cache().per_token == sum(each.nbytes for each in read.values())
    step(x[:, 1:])
    assert report.cache(3).at_length == sum(each.nbytes for each in read.values())


def test_caches_of_known_models(run):
    text = run("check", "llama3_8b", "--dtype", "bfloat16", "--optimiser", "sgd").stdout
    assert "128.0 KiB for each token; 1.0 GiB for the batch at 8,192 tokens" in text
    assert "Decoder ×32" in text
    assert archdsl.check("mamba").cache() == (0, 4 * 24 * 1536 * (16 + 3), 2048)
    assert archdsl.check("t5_small").cache().at_length == 4 * 6 * 2 * 512 * (128 + 512)
    assert (
        archdsl.check("bert_base").cache() is archdsl.check("resnet18").cache() is None
    )


@pytest.mark.parametrize(
    ("name", "optimizer"), [("batch", "adam"), ("length", None), ("width", "sgd")]
)
def test_fit_finds_the_most_that_memory_holds(name, optimizer):
    def needed(value):
        options = {"length": {"input": f"Ids({value})"}, "width": {"width": value}}.get(
            name, {}
        )
        report, batch = (
            archdsl.check("smollm2_135m", **options),
            value if name == "batch" else 1,
        )
        weights, activations, training = report.memory(
            batch, "bfloat16", optimizer or "adam"
        )
        return (
            training
            if optimizer
            else weights + activations + report.cache(batch, "bfloat16").at_length
        )

    found = archdsl.fit(
        "smollm2_135m", name, memory="24G", dtype=torch.bfloat16, optimizer=optimizer
    )
    assert (
        found.best.memory
        == needed(found.best.value)
        <= 24 << 30
        < needed(found.beyond.value)
    )
    assert found.beyond.value - found.best.value == (18 if name == "width" else 1)
