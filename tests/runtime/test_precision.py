"""Models are compared at full precision, whatever PyTorch has been set to."""

import pytest
import torch

from archdsl.runtime import examples

# The settings belong to the process, and some cannot be set back to how they began.
SCRIPT = """if True:
    import torch, archdsl
    from torch import backends
    from archdsl.runtime import examples

    def precisions():
        cudnn, mkldnn = backends.cudnn, backends.mkldnn
        leaves = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
        return [each.fp32_precision for each in leaves]

    def state():
        now, general = precisions(), backends.fp32_precision
        backends.fp32_precision = "ieee"
        inherited = precisions()
        backends.fp32_precision = general
        return now, general, inherited

    for setting in {settings!r}:
        exec(setting)
        before = state()
        with examples.comparable():
            assert set(precisions()) == {{"ieee"}}, setting
        plain = torch.nn.Sequential(torch.nn.Linear(4, 2))
        archdsl.optimize(archdsl.load(text="[4] -> Linear(2)", weights=plain))
        archdsl.from_module(plain, input=(4,))
        assert state() == before, setting
        print("same")"""


@pytest.mark.parametrize(
    "settings",
    [
        [
            "pass",
            "backends.cudnn.allow_tf32 = False",
            "backends.cuda.matmul.allow_tf32 = True",
            "torch.set_float32_matmul_precision('medium')",
        ],
        [
            "backends.fp32_precision = 'tf32'",
            "backends.fp32_precision = 'bf16'",
            "backends.cudnn.conv.fp32_precision = 'ieee'",
            "backends.cudnn.fp32_precision = 'tf32'",
            "backends.mkldnn.set_flags(_fp32_precision='bf16')",
            "backends.mkldnn.conv.fp32_precision = 'bf16'",
        ],
    ],
)
def test_each_setting_is_turned_off_and_put_back(settings, python):
    printed = python("-c", SCRIPT.format(settings=settings))
    assert printed.split() == ["same"] * len(settings)


def test_autocast_is_turned_off_and_put_back():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        with examples.comparable():
            assert (x @ x).dtype is torch.float32
        assert (x @ x).dtype is torch.bfloat16
