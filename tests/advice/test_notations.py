"""What people paste from papers, Keras and PyTorch."""

import pytest

import archdsl


def error_in(text):
    return archdsl.check(text=text).errors[0]


@pytest.mark.parametrize(
    ("text", "meant", "assumption"),
    [
        ("784-100-10", "[784] → FC(100) → Linear(10)", "a ReLU follows"),
        (
            "net N = 784 – 500 – 10  # Hinton",
            "[784] → FC(500) → Linear(10)",
            "the input's size",
        ),
        ("[8] → 300-10", "FC(300) → Linear(10)", "a ReLU follows"),
        (
            "1x29x29-20C4-MP2-40C5-MP3-150N-10N",
            "1×29×29 → CNN(20, 4) → MP(2) → CNN(40, 5) → MP(3) → FC(150) → Linear(10)",
            "no padding",
        ),
        (
            "32x32x3-(2x64C3)-P2-10FC-SVM",
            "3×32×32 → CNN(64, 3)^2 → MP(2) → Linear(10)",
            "channels last",
        ),
    ],
)
def test_a_dash_chain_gets_one_error_with_its_translation(text, meant, assumption):
    (error,) = archdsl.check(text=text).errors
    assert error.help == f"write {meant}"
    assert assumption in " ".join(error.notes)
    assert error.fixes


def test_subtraction_stays_subtraction():
    assert archdsl.check(
        text="let n = 784-100-10\nnet N = [4] → Linear(n-600-70)"
    ).outputs == [(4,)]
    assert "dashes" not in error_in("[4] → Linear(3-2-1)").message


@pytest.mark.parametrize(
    ("start", "call", "meant"),
    [
        ("[20]", 'Dense(10, activation="softmax")', "Linear(10) → Softmax"),
        (
            "[20]",
            "layers.Dense(10, 'tanh', use_bias=False)",
            "Linear(10, bias=false) → Tanh",
        ),
        (
            "3×9×9",
            "Conv2D(32, (3, 3), strides=2, padding='same', activation='relu')",
            "Conv(32, 3, s=2, p=same) → ReLU",
        ),
        (
            "3×9×9",
            "nn.Conv2d(3, 16, (3, 1), 2, padding=1, bias=False)",
            "Conv(16, [3, 1], s=2, p=1, bias=false)",
        ),
        ("3×9×9", "MaxPooling2D()", "MP(2)"),
        ("3×9×9", "BatchNormalization()", "BN(eps=0.001, momentum=0.01)"),
        ("Seq(5, 8)", "nn.LSTM(8, 16, 2, batch_first=True)", "LSTM(16, layers=2)"),
        ("Seq(5, 8)", "layers.GRU(units=16)", "GRU(16, last=true)"),
        (
            "[4]",
            "nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True))",
            "Linear(8) → ReLU",
        ),
    ],
)
def test_a_foreign_call_gets_its_whole_translation(start, call, meant):
    assert error_in(f"{start} → {call}").help == f"write {meant}"
    assert archdsl.check(text=f"{start} → {meant}").ok


@pytest.mark.parametrize(
    "argument",
    ["kernel_regularizer='l2'", "activation=my_own", "activation='hard_sigmoid'"],
)
def test_no_translation_drops_or_changes_an_argument(argument):
    errors = archdsl.check(text=f"[4] → Dense(3, {argument})").errors
    assert not any("ReLU" in x.help or "write Linear" in x.help for x in errors)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "Seq(26, 512) → LSTM(64, bidirectional=true)\nexpect params 295_424",
            "a second with 512 values",
        ),
        ("3×8×8 → Conv(4, 1) → BN\nexpect params 32", "the 8 running statistics"),
        ("Seq(2, 3) → BN → RNN(2)\nexpect params 24", "buffers here and has one bias"),
        ("3×64×64 → resnet18 → Linear(2)", 'from "resnet" import resnet18'),
        ("8×8×8 → SE(4)", 'from "parts" import SE'),
        ("[100, 8] → LSTM(32)", "write Seq(100, 8)"),
        (
            "3×255×255 → (CNN(32, 3, p=1) → MP(2))^2 → ConvT(32, 3) → ReLU → ConvT(3, 3) → 3×255×255",
            "use s=2 in ConvT(32, 3) and ConvT(3, 3)",
        ),
    ],
)
def test_the_help_names_the_cause(text, words):
    assert words in error_in(text).help


def test_a_stray_brace_is_shown_as_it_was_typed():
    assert "`}`" in error_in("[8] → FC(8) → Linear(2)}").message


@pytest.mark.parametrize(
    "name", ["Transformer", "Stem", "Average", "Gate", "Softmin", "Conformer"]
)
def test_no_suggestion_is_nonsense(name):
    assert "did you mean" not in error_in(f"[4] → {name}").help
