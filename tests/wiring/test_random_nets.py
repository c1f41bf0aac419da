"""Random nets in every form of the language, against the modules that are built from them."""

import inspect

from hypothesis import event, given, settings
from hypothesis import strategies as st
from support.oracle import assert_agrees, assert_ruff_clean
from support.random_nets import EXAMPLES, RandomNet, is_small
from support.refusals import assert_pytorch_refuses_too

import archdsl
from archdsl.advice.probing import Prober


@settings(max_examples=EXAMPLES)
@given(st.randoms(use_true_random=True))
def test_the_checker_and_the_module_agree(random):
    net = RandomNet(random)
    text = net.text()
    report = archdsl.check(text=text)
    if not is_small(report):
        event("too large to run")
        return
    if not report.ok:
        event("refused")
        assert_pytorch_refuses_too(report)
        return
    event("accepted")
    model = archdsl.load(text=text)
    assert_agrees(model, report)
    if net.chance(0.25):
        assert_ruff_clean(archdsl.emit(text=text))

    kept = inspect.signature(type(model)).parameters
    others = {name: value for name, value in net.settings().items() if name in kept}
    changed = archdsl.check(text=text, **others)
    if changed.ok and is_small(changed):
        assert_agrees(type(model)(**others), changed)


@settings(max_examples=EXAMPLES)
@given(st.randoms(use_true_random=True))
def test_a_probe_gives_the_totals_of_a_check(random):
    report = archdsl.check(text=RandomNet(random).text())
    if report.circuit:
        prober = Prober(report)
        probe = prober.run()
        assert probe.failed != report.complete
        if report.complete:
            assert (probe.params, probe.macs) == (report.params, report.macs)
            assert not prober.fails_at_any_size()
