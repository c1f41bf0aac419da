"""The flat graph of a net, and edits to it."""

import pickle

import pytest

import archdsl
from archdsl.layers import DType


def wiring(graph):
    return {node.name: [value.name for value in node.inputs] for node in graph}


def test_values_have_a_shape_a_layout_and_a_dtype():
    (embed,) = archdsl.check(text="Ids(5) → Embed(9, 4)").layers
    assert (embed.x.dtype, embed.tensor.dtype) == (DType.INTEGER, DType.FLOAT)
    assert (embed.shape, embed.tensor.features) == ((5, 4), 4)


def test_editing_a_copy_keeps_users_true_and_the_original_whole():
    graph = archdsl.check(text="[4] → Tanh → DO → Add(Id, Id) → DO").flat
    before, edited = wiring(graph), graph.copy()
    for node in edited:
        if node.kind == "DO":
            edited.bypass(node)
    tanh, add = edited.nodes
    assert wiring(edited) == {"tanh1": ["input"], "add1": ["tanh1", "tanh1"]}
    assert (edited.users(tanh.output), edited.outputs) == ([add, add], {"": add.output})
    assert edited.only_user(tanh.output) is edited.only_user(add.output) is None
    assert wiring(graph) == before


def test_a_deep_graph_can_be_pickled():
    graph = archdsl.check("resnet152").flat
    assert wiring(pickle.loads(pickle.dumps(graph))) == wiring(graph)


@pytest.mark.parametrize(
    "round_", ["FC(4)", "Res(FC(4) → BN)", "Concat(Id, Linear(1))", "(Tanh → FC(4)^3)"]
)
@pytest.mark.parametrize("context", ["{}", "stack: ({})", "fc3: Linear(2) → {}"])
def test_a_repeat_flattens_as_its_rounds_written_out(round_, context):
    repeated, written = (
        archdsl.check(text=f"[2] → {context.format(chain)} → Linear(1)")
        for chain in (f"{round_}^5", " → ".join([round_] * 5))
    )
    assert repeated.to_json(batch=2) == written.to_json(batch=2)


def test_a_cost_that_a_fault_hides_is_unknown():
    layers = archdsl.check(text="[4] → Linear(3) → Nonsense → Linear(2)").to_json()[
        "layers"
    ]
    assert [layer["params"] for layer in layers] == [15, None]


def test_the_table_stays_folded_with_a_batch(run):
    table = run("check", "-e", "[1, 99] → Conv(1, 3, p=1)^4", "--batch", "1").stdout
    (row,) = (line for line in table.splitlines() if "Conv" in line)
    assert ("×4" in row, row.split()[-1]) == (True, "9")
