import re
import shutil
import subprocess
from itertools import combinations, pairwise
from pathlib import Path
from xml.etree import ElementTree

import nbclient
import nbformat
import pytest
from support.paths import ROOT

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


def around(points, margin=0):
    xs, ys = zip(*points)
    left, top = min(xs) - margin, min(ys) - margin
    return Box(left, top, max(xs) + margin - left, max(ys) + margin - top)


def texts(svg):
    return [
        element.text
        for element in ElementTree.fromstring(svg).iter(
            "{http://www.w3.org/2000/svg}text"
        )
    ]


@pytest.mark.parametrize(
    "how",
    [("blocks", 0), ("blocks", 1), ("blocks", 0, "right"), ("volumes", 0)],
    ids=str,
)
@pytest.mark.parametrize("net", FAMILIES)
def test_nothing_overlaps_and_no_edge_crosses_a_box(net, how):
    canvas = picture(archdsl.check(net), *how)
    solids = [
        around([p for face in canvas.faces[at : at + 3] for p in face.points])
        for at in range(0, len(canvas.faces), 3)
    ]
    labels = [text.bounds for text in canvas.texts]
    for group in (labels + solids, canvas.boxes, canvas.frames):
        assert not any(overlap(a, b) for a, b in combinations(group, 2))
    assert min(min(box.x, box.y) for box in labels) >= 0
    # A curve stays within the rectangle between its ends.
    pieces = [
        around(ends, 0.3) for edge in canvas.edges for ends in pairwise(edge.points)
    ]
    assert not any(
        overlap(piece, box)
        for piece in pieces
        for box in (*canvas.boxes, *solids, *labels)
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


def test_rounds_that_differ_only_in_their_dropout_are_one_box():
    text = """block U(p, a) = Res(Linear(4) → LeakyReLU(a) → DO(p))
        net N = [4] → [U(p, 0.5) for p in [0, 0.1, 1 / 3]] → U(0.1, 0.25)"""
    found = texts(archdsl.draw(archdsl.check(text=text)))
    assert {"U(0…0.3333, 0.5)", "×3", "U(0.1, 0.25)"} <= set(found)


def test_volumes_name_every_layer_with_its_kernel_and_stride():
    found = texts(archdsl.draw("alexnet", "volumes"))
    assert found[2:6] == ["LRN", "stride 4", "CNN 11×11", "96×55×55"]
    assert {"2 × CNN 3×3", "2 × (FC, DO)"} <= set(found) and found.count("LRN") == 2


@pytest.mark.parametrize("net", ["resnet50", "efficientnet_b0", "mixer_b_16"])
def test_volumes_leave_out_what_is_inside_a_branch(net):
    shapes = [
        text
        for text in texts(archdsl.draw(net, "volumes"))
        if re.fullmatch(r"\d+(×\d+)*", text)
    ]
    assert len(shapes) < 11 and not any(each.endswith("×1×1") for each in shapes)


@pytest.mark.parametrize(
    ("net", "skips"),
    [("unet", 4), ("ddpm_cifar10", 3), ("fpn_resnet50", 3), ("resnet50", 0)],
)
def test_the_skips_of_a_u_are_level_and_nested(net, skips):
    found = sorted(
        edge.points
        for edge in picture(archdsl.check(net), "volumes").edges
        if edge.dashed
    )
    assert len(found) == skips and all(start[1] == end[1] for start, end in found)
    for (start, end), (inner_start, inner_end) in pairwise(found):
        assert inner_end[0] < end[0] and inner_start[1] > start[1]


def test_a_recursive_block_is_drawn_at_every_level_as_a_u():
    canvas = picture(archdsl.check("unet"), direction="right")
    levels = [
        text.y
        for text in canvas.texts
        if text.text.startswith("Double") and not text.bold
    ]
    assert len(levels) == 9 and levels == pytest.approx(levels[::-1], abs=5)
    assert all(below - above > 30 for above, below in pairwise(levels[:5]))


@pytest.mark.parametrize("direction", ["down", "right"])
def test_each_input_has_its_own_named_arrow(direction):
    text = """net N = Inputs(a=Seq(4, 8), b=Seq(6, 8), m=Ids(6)) → Attention(2, context=b, mask=m)"""
    canvas = picture(archdsl.check(text=text), direction=direction)
    assert {"context", "mask"} <= set(texts(canvas.svg()))
    assert len({edge.points[-1] for edge in canvas.edges if edge.arrow}) == 4


def test_a_sideways_net_is_wider_than_tall():
    width, height = picture(archdsl.check("lenet5"), direction="right").size
    assert width > 4 * height


def test_tikz_has_every_text_and_runs_none(run):
    text = (
        r'block B(s) = Tanh if s != ""'
        + "\n"
        + r'net N = [2] -> B("}\input{x}%") -> Linear(2)'
    )
    assert run("draw", "-e", text, "-o", "net.tex").exit_code == 0
    found, report = Path("net.tex").read_text("utf-8"), archdsl.check(text=text)
    assert found == archdsl.draw(report, format="tikz")
    assert found.count(r"\node") == len(picture(report).texts)
    assert r"\input" not in found and r"input\{x\}\%" in found


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_the_tikz(tmp_path):
    figures = [
        archdsl.draw("unet", "volumes", format="tikz"),
        archdsl.draw("t5_small", format="tikz"),
    ]
    start = r"\documentclass{article}\usepackage{tikz}\begin{document}"
    (tmp_path / "paper.tex").write_text(
        start + "\n".join(figures) + r"\end{document}", "utf-8"
    )
    subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, input=b""
    )
    assert (tmp_path / "paper.pdf").read_bytes().startswith(b"%PDF")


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
    notebook = nbformat.read(ROOT / "docs/example.ipynb", as_version=4)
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
