"""Given other arguments, a generated class is the net that `load` gives for them."""

import cProfile
import inspect
import pstats
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError
from support.oracle import (
    assert_agrees,
    assert_ruff_clean,
    assert_same_weights,
    classes_in,
    inputs_for,
    net_class,
    perturb,
)
from support.parametrised_nets import ParametrisedNet
from support.random_nets import EXAMPLES, is_small

import archdsl
from archdsl.lower import helpers
from archdsl.resources import bundled_nets
from archdsl.runtime import examples


def has_declared_type(value, parameter):
    try:
        TypeAdapter(parameter.annotation).validate_python(value, strict=True)
    except ValidationError:
        return False
    return True


def assert_same_net(model, text, values):
    report, loaded = (
        archdsl.check(text=text, **values),
        archdsl.load(text=text, **values),
    )
    assert_agrees(perturb(loaded), report)
    assert_same_weights(model, report)
    assert list(model.state_dict()) == list(loaded.state_dict())
    model.eval().double().load_state_dict(loaded.state_dict())
    inputs = inputs_for(report, dtype=torch.float64)
    with examples.comparable():
        torch.testing.assert_close(model(*inputs), loaded(*inputs), equal_nan=True)


def assert_classes_work_with_their_defaults(source):
    """Each is built again from the required arguments that the net gave it."""
    *blocks, net = (cls for cls in classes_in(source) if "__init__" in vars(cls))
    with ExitStack() as stack:
        spies = {
            cls: stack.enter_context(
                patch.object(cls, "__init__", autospec=True, side_effect=cls.__init__)
            )
            for cls in blocks
            if cls.__name__ not in helpers.sources()
        }
        net()
    for cls, spy in spies.items():
        signature = inspect.signature(cls)
        optional = {
            name: parameter
            for name, parameter in signature.parameters.items()
            if parameter.default is not parameter.empty
        }
        assert all(has_declared_type(each.default, each) for each in optional.values())
        for (_, *arguments), keywords in spy.call_args_list[:1]:
            given = signature.bind(*arguments, **keywords).arguments
            cls(**{name: given[name] for name in given.keys() - optional})


def compare_with_load(net):
    """Yields what became of each set of values."""
    text = net.text()
    report = archdsl.check(text=text)
    if not (report.ok and is_small(report)):
        yield "spec refused"
        return
    source = archdsl.emit(text=text)
    assert_classes_work_with_their_defaults(source)
    cls = net_class(source)
    assert_agrees(cls(), report)
    taken = inspect.signature(cls).parameters
    for _ in range(3):
        values = {
            name: value for name, value in net.overrides().items() if name in taken
        }
        changed = archdsl.check(text=text, **values)
        if not (values and changed.ok and is_small(changed)):
            yield "values refused"
            continue
        try:
            assert_same_net(cls(**values), text, values)
            yield "same net"
        except TypeError:
            if all(has_declared_type(values[name], taken[name]) for name in values):
                raise
            assert_agrees(archdsl.load(text=text, **values), changed)
            yield "not of the declared type"


@settings(max_examples=EXAMPLES)
@given(st.randoms(use_true_random=True))
def test_random_nets(random):
    for outcome in compare_with_load(ParametrisedNet(random)):
        event(outcome)


@pytest.mark.parametrize(
    "net", {path: net for net, path in reversed(bundled_nets().items())}.values()
)
def test_each_parameter_of_each_bundled_family(net):
    source = archdsl.emit(net)
    cls = net_class(source)
    with torch.device("meta"):
        assert_classes_work_with_their_defaults(source)
    for name, parameter in inspect.signature(cls).parameters.items():
        # One that is worked out from the others has None in the signature.
        default = 4 if parameter.default is None else parameter.default
        half = default / 2 if isinstance(default, float) else default // 2
        others = [not default] if isinstance(default, bool) else [half, 2 * default, 1]
        changes = ({name: value} for value in others)
        values = next(each for each in changes if archdsl.check(net, **each).ok)
        with torch.device("meta"):
            model = cls(**values)
        assert_same_weights(model, archdsl.check(net, **values))
        assert repr(model) == repr(archdsl.load(net, device="meta", **values))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("net N(w = 4, h = 2 * w) = [5] → FC(w) → Linear(h)", {"w": 2}),
        ("net N(w = 4, h = 2 * w) = [5] → FC(w) → Linear(h)", {"w": 2, "h": 3}),
        ("net N(w = 4, h = w, o = [h, h + 1]) = [5] → [FC(c) for c in o]", {"w": 2}),
        ("net N(w = 4, head = Linear(2 * w)) = [5] → head", {"w": 3}),
        ("net N(a = 0.1, act = LeakyReLU(a)) = [5] → Linear(9) → act", {"a": 0.5}),
        ("net N(side = 4, x = 2×side×side) = x → Linear(2)", {"side": 3}),
        ("net N(s = 2) = 1×5×5 → Up(s) → Linear(2)", {"s": 1.5}),
        ("net N(s = [2, 2]) = 1×5×5 → Up(s) → Linear(2)", {"s": (1.5, 0.5)}),
        ("net N(m = 2) = [4] → Linear(round(3 * m))^ceil(m)", {"m": 1.4}),
        ("net N(m = 2) = [4] → Affine(4 * m // 2)", {"m": 1.25}),
        ("net N(m = [1, 0.5]) = [4] → Linear(4 * m[0])", {"m": (0.5, 1)}),
        ("net N(k = [1, 3]) = 1×5×5 → (Tanh if k == [1, 1]) → MP(k)", {"k": [1, 1]}),
        ("net N(m = 1) = [4] → Linear(8 * m)", {"m": 0.5}),
        ("net N(e = 1) = [4] → Linear(8 * 2^e)", {"e": -2}),
        ("net N(n = 2) = [4] → a: [Linear(8 * 2^-i) for i in range(n)]", {"n": 3}),
    ],
)
def test_values_that_differ_in_more_than_size(text, values):
    assert_same_net(net_class(archdsl.emit(text=text))(**values), text, values)


def test_an_overridden_default_no_longer_follows_the_others():
    text = "net N(w = 4, h = 2 * w) = [5] → FC(w) → Linear(h)"
    cls = net_class(archdsl.emit(text=text, h=3))
    assert_same_net(cls(w=2), text, {"w": 2, "h": 3})


def test_a_parameter_is_built_in_if_one_that_follows_it_is():
    text = "net N(n = 1, depth = 2 * n, c = 3) = 1×4×4 → FC(8)^depth → Linear(c)"
    cls = net_class(archdsl.emit(text=text))
    assert list(inspect.signature(cls).parameters) == ["c"]
    assert "Built for n=1 and depth=2" in cls.__doc__


@pytest.mark.parametrize(("other", "value"), [("none", None), ("same", "same")])
def test_a_value_that_would_take_a_branch_which_was_left_out_is_refused(other, value):
    text = f"block B(v) = Linear(3 if v == {other} else 5)\nnet N(p = 1) = [4] → B(p)"
    cls = net_class(archdsl.emit(text=text))
    assert_ruff_clean(archdsl.emit(text=text))
    assert_same_net(cls(p=2), text, {"p": 2})
    with pytest.raises(TypeError, match=f"for p={value!r}, generate this class again"):
        cls(p=value)


def test_a_list_for_a_padding_is_not_read_as_sides():
    cls = net_class(archdsl.emit(text="net N(n = 1) = 1×4×4 → Pad(n)"))
    with pytest.raises(TypeError):
        cls(n=(1, 2))(torch.zeros(1, 1, 4, 4))


@pytest.mark.parametrize(
    "text",
    [
        "block C(k = 1) = Conv(2, k, p=half)\nnet N = 3×9×9 → C → C([1, 7])",
        "block C(k = [1, 3]) = Conv(2, k, p=half)\nnet N = 3×9×9 → C(3) → C",
        "block C(by = 0.5) = Linear(by * cin)\nnet N = [4] → C(2) → C",
    ],
)
def test_a_block_called_with_another_kind_of_value_than_its_default(text):
    assert_classes_work_with_their_defaults(archdsl.emit(text=text))
    assert_agrees(archdsl.load(text=text), archdsl.check(text=text))


@pytest.mark.parametrize(
    "item",
    [
        "(Linear(4) if p#)",
        "(a#: Linear(4 + #) if p#)",
        "Res(Linear(4), when=p#)",
        "Maybe(p#)",
        "Own#(p#)",
        "Linear(4)^(1 if p# else 0)",
    ],
)
def test_the_work_of_generating_grows_linearly_with_optional_layers(item):
    def calls(count):
        def each(template, between):
            return between.join(template.replace("#", str(i)) for i in range(count))

        body = "(on) = (Linear(4) if on) → Linear(4)\n"
        text = (
            f"block Maybe{body}{each(f'block Own#{body}', '')}"
            f"net N(c = 2, {each('p# = true', ', ')}) = [4] → {each(item, ' → ')} → Linear(c)"
        )
        with cProfile.Profile() as profile:
            source = archdsl.emit(text=text)
        assert "c" in inspect.signature(net_class(source)).parameters
        return pstats.Stats(profile).total_calls

    assert calls(100) < 6 * calls(25)
