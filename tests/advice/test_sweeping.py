"""One pass over a graph, against wiring the spec anew at each size."""

import random

import pytest
from support.random_equations import seeded
from support.random_nets import EXAMPLES, RandomNet, is_small

import archdsl
from archdsl.advice.probing import Prober
from archdsl.advice.sweeping import Sweeper


def wired_counts(report, cases):
    circuits = map(Prober(report).run, cases)
    return [each.params if each and not each.failed else None for each in circuits]


def counts_that_agree(report, sizes=(1, 2, 3, 4, 5, 8, 13, 32, 33)):
    sweeper = Sweeper(report)
    cases = [
        sweeper.prober.resized({axis: size}, x)
        for x in sweeper.prober.inputs
        for axis in range(x.rank)
        for size in sizes
    ]
    counts = sweeper.params(cases)
    assert counts == wired_counts(report, cases), report.target.source.text
    return set(counts)


@pytest.mark.parametrize(
    "spec_for",
    [lambda seed: RandomNet(random.Random(seed)).text(), lambda n: seeded(n).spec()],
    ids=["nets", "equations"],
)
def test_random_specs(spec_for):
    reports = (archdsl.check(text=spec_for(seed)) for seed in range(EXAMPLES))
    found = [counts_that_agree(each) for each in reports if each.ok and is_small(each)]
    assert any(None in counts and len(counts) > 1 for counts in found)


@pytest.mark.parametrize(
    "text",
    [
        "3×8×8 → Conv(4, 3) → 4×6×6 → GAP",
        "3×8×8 → Flatten → a: Linear(192) → Reuse(a)",
        "block Wide = Linear(2 * cin)\nnet N = 3×8×8 → Flatten → Wide",
        "3×8×8 → Conv(4, 3) → Linear(x.shape[-1])",
    ],
    ids=["claim", "shared weights", "features of a block", "size that is read"],
)
def test_what_the_graph_does_not_show(text):
    report = archdsl.check(text=text)
    assert counts_that_agree(report) > {report.params}


def test_a_deep_net_is_not_wired_again(monkeypatch):
    monkeypatch.delattr(Prober, "run")
    height, _ = archdsl.sizes("efficientnet_b7").axes
    assert height.working == height.same_weights == height.tried
