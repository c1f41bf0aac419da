from itertools import combinations, pairwise
from pathlib import Path
from xml.etree import ElementTree

import nbclient
import nbformat
import pytest

import archdsl
from archdsl.drawing import picture
from archdsl.drawing.canvas import ALARM, Box
from archdsl.resources import bundled_nets

FAMILIES = list({path: net for net, path in bundled_nets().items()}.values())


def overlap(a, b):
    return (
        min(a.x + a.width, b.x + b.width) - max(a.x, b.x) > 0.5
        and min(a.y + a.height, b.y + b.height) - max(a.y, b.y) > 0.5
    )


def texts(svg):
    return [
        element.text
        for element in ElementTree.fromstring(svg).iter(
            "{http://www.w3.org/2000/svg}text"
        )
    ]


@pytest.mark.parametrize(
    ("style", "depth"), [("blocks", 0), ("blocks", 1), ("volumes", 0)]
)
@pytest.mark.parametrize("net", FAMILIES)
def test_nothing_overlaps_and_no_edge_crosses_a_box(net, style, depth):
    canvas = picture(archdsl.check(net), style, depth)
    labels = [text.bounds for text in canvas.texts]
    for group in (labels, canvas.boxes, canvas.frames):
        assert not any(overlap(a, b) for a, b in combinations(group, 2))
    assert min(min(box.x, box.y) for box in labels) >= 0
    # A curve stays within the rectangle between its ends.
    pieces = [
        Box(min(x1, x2) - 0.3, min(y1, y2), abs(x1 - x2) + 0.6, abs(y1 - y2))
        for edge in canvas.edges
        for (x1, y1), (x2, y2) in pairwise(edge.points)
    ]
    assert not any(
        overlap(piece, box) for piece in pieces for box in (*canvas.boxes, *labels)
    )


@pytest.mark.parametrize(("net", "count"), [("resnet152", "×35"), ("gpt2", "×12")])
def test_deep_nets_fit_on_a_page(net, count):
    canvas = picture(archdsl.check(net))
    assert max(canvas.size) <= 1123
    assert count in texts(canvas.svg())


@pytest.mark.parametrize(
    ("chain", "counts", "convolutions"),
    [
        ("(Res(CNN(4, 3, p=1)) → Conv(4, 1) → BN)^8", ["×8"], 2),
        ("(Conv(4, 1) → AP(1))^3 → (Conv(8, 1) → MP(1))^5", ["×3", "×4"], 3),
        ("(Conv(4, 1) → MP(2))^3", [], 3),
        ("Add(Id, (Conv(4, 1) → AP(1))^2)", [], 2),
    ],
)
def test_equal_rounds_are_drawn_once_with_their_count(chain, counts, convolutions):
    found = texts(archdsl.draw(archdsl.check(text=f"4×8×8 → {chain}")))
    assert [text for text in found if text.startswith("×")] == counts
    assert sum(text.startswith("Conv") for text in found) == convolutions


def test_volumes_name_sizes_kernels_and_strides():
    assert {"96×55×55", "11×11", "stride 4"} <= set(
        texts(picture(archdsl.check("alexnet"), "volumes").svg())
    )


def test_a_fault_is_drawn_as_far_as_it_goes(run):
    result = run("draw", "-e", "3×8×8 → Conv(4, 3) → Conv(4, 9) → GAP", "-o", "net.svg")
    svg = Path("net.svg").read_text("utf-8")
    assert (result.exit_code, f'stroke="{ALARM}"' in svg) == (1, True)
    assert any("kernel of Conv is larger" in text for text in texts(svg))


def test_text_stays_text(tmp_path):
    path = tmp_path / "<script>&.arch"
    path.write_text(
        'block B(s) = Tanh if s != ""\nnet N = [2] -> B("</text><script>\x01") -> Linear("<script>")'
    )
    report = archdsl.check(path)
    assert any("<script>" in text for text in texts(picture(report).svg()))
    assert "<script>" not in report._repr_html_()


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_other_formats(run, suffix, start):
    assert run("draw", "lenet5", "-o", f"net.{suffix}").exit_code == 0
    assert Path(f"net.{suffix}").read_bytes().startswith(start)


def test_the_example_notebook():
    notebook = nbformat.read(
        Path(__file__).parents[1] / "docs/example.ipynb", as_version=4
    )
    nbclient.NotebookClient(notebook).execute()
    report, _, fault = (
        cell.outputs[0] for cell in notebook.cells if cell.cell_type == "code"
    )
    assert all(tag in report.data["text/html"] for tag in ("<table>", "<svg"))
    assert fault.traceback[0].startswith("error[shape-mismatch]")
    assert ".py" not in "".join(fault.traceback)


def test_none_of_the_tools_imports_torch(python):
    script = """if True:
        import sys, archdsl, archdsl.editor.server, archdsl.syntax.formatter
        archdsl.check("resnet18")._repr_html_()
        print("torch" in sys.modules)"""
    assert python("-c", script).strip() == "False"


def test_the_volumes_of_a_net_with_a_false_claim_stop_there():
    report = archdsl.check(text="1×8×8 → Conv(2, 3) → Flatten → [100] → Linear(2)")
    assert "2×6×6" in texts(archdsl.draw(report, "volumes"))
