"""What is kept from earlier checks never changes an answer."""

import pytest

import archdsl
from archdsl import memo


@pytest.mark.parametrize("net", ["efficientnet_b0", "densenet121", "unet", "fpn"])
def test_a_check_is_the_same_after_checks_at_other_sizes(net):
    sizes = [(3, side, side) for side in (224, 8, 250, 256)]
    in_turn = [archdsl.check(net, input=size).to_json() for size in sizes]
    for size, found in zip(sizes, in_turn):
        memo.forget_all()
        assert archdsl.check(net, input=size).to_json() == found
