"""`generate` against a loop over the whole forward pass."""

import pickle

import pytest
import torch
from support.kernels import force

import archdsl

NET = """net N = Ids(8) → Embed(20, 16) → PosEmbed(24) → Res(Attention(2, causal=true))
  → Res(GRU(16)) → DO → Linear(20)"""


def loaded(spec=None, **options):
    torch.manual_seed(0)
    return archdsl.load(spec, **options).eval()


@pytest.fixture
def model():
    return loaded(text=NET)


@torch.no_grad()
def looped(next_logits, ids, count):
    for _ in range(count):
        ids = torch.cat([ids, next_logits(ids).argmax(-1, keepdim=True)], 1)
    return ids


def test_greedy_tokens_from_a_loaded_an_optimised_and_a_pickled_model(model):
    ids = torch.randint(20, (3, 4))
    expected = looped(lambda x: model(x)[:, -1], ids, 15)
    fast = archdsl.optimize(model)
    for each in (model, fast, pickle.loads(pickle.dumps(fast))):
        assert torch.equal(archdsl.generate(each, ids, 15), expected)
    assert torch.equal(archdsl.generate(model, ids[0].tolist(), 15), expected[0])
    assert torch.equal(archdsl.generate(model, ids, 0), ids)


def test_padding_on_either_side_changes_nothing(model):
    ids = torch.randint(20, (3, 6))
    mask = torch.tensor([[0, 0, 0, 0, 1, 1], [1] * 6, [1, 1, 1, 0, 0, 0]])
    found = archdsl.generate(model, ids.masked_fill(mask == 0, -100), 3, mask=mask)
    for row, prompt, is_real in zip(found, ids, mask.bool()):
        assert torch.equal(row[6:], archdsl.generate(model, prompt[is_real], 3)[-3:])


def test_a_stop_token_ends_its_row_and_fills_it(model):
    ids = torch.randint(20, (2, 3))
    free = archdsl.generate(model, ids, 12)[:, 3:].tolist()
    stops = [free[0][1], free[1][4]]
    ends = [min(row.index(x) for x in stops if x in row) for row in free]
    expected = [
        [row[min(at, end)] for at in range(max(ends) + 1)]
        for row, end in zip(free, ends)
    ]
    assert archdsl.generate(model, ids, 12, stop=stops)[:, 3:].tolist() == expected


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.5}, [0, 4, 0, 3]),
        ({"top_k": 9, "temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_shares(options, weights):
    model = loaded(text="Ids(1) → Embed(4, 4)")
    next(model.parameters()).data[:] = torch.tensor([1, 4, 2, 3]).log()
    ids, generator = torch.zeros(20_000, 1, dtype=int), torch.Generator().manual_seed(0)
    drawn = archdsl.generate(model, ids, 1, generator=generator, **options)[:, 1]
    shares = torch.tensor(weights) / sum(weights)
    assert (drawn.bincount(minlength=4) / 20_000 - shares).abs().max() < 0.015
    assert shares[drawn].all()


def test_an_encoder_runs_once(monkeypatch):
    sizes = {"vocab": 20, "width": 16, "depth": 2, "heads": 2, "hidden": 8}
    model = loaded("flan_t5_small", **sizes)
    for each in model.parameters():
        torch.nn.init.normal_(each, std=0.5)
    source = {"ids": torch.randint(20, (2, 7)), "mask": torch.ones(2, 7, dtype=int)}
    source["mask"][1, 4:] = 0

    def next_logits(ids):
        return model(**source, decoder_ids=ids, decoder_mask=ids * 0 + 1)[:, -1]

    start = torch.zeros(2, 1, dtype=int)
    expected, lengths = looped(next_logits, start, 9), []
    norm = torch.nn.RMSNorm.forward
    monkeypatch.setattr(
        torch.nn.RMSNorm,
        "forward",
        lambda m, x: lengths.append(x.size(1)) or norm(m, x),
    )
    assert torch.equal(archdsl.generate(model, start, 9, inputs=source), expected)
    # Its five norms also run when the first step is compared with the model.
    assert lengths.count(7) == 10 and set(lengths) == {1, 7}


def test_wavenet():
    model, ids = (
        loaded("wavenet", classes=9, width=4, hidden=8),
        torch.randint(9, (1, 3)),
    )
    for each in model.parameters():
        torch.nn.init.normal_(each, std=0.7)
    expected = looped(lambda x: model(x)[..., -1], ids, 20)
    assert torch.equal(archdsl.generate(model, ids, 20), expected)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_new_tokens": 30}, "PosEmbed holds 24 positions, but gets 31"),
        ({"max_new_tokens": -1}, "max_new_tokens must be"),
        ({"ids": [[1, 2], [3]]}, "pad prompts to one length"),
        ({"ids": [[0.5]]}, "must be integers"),
        ({"ids": []}, "must be integers"),
        ({"mask": [[0, 0]]}, "without any token"),
        ({"mask": [[1]]}, r"mask has the shape \[1, 1\]"),
        ({"top_p": 0}, "top_p must be"),
        ({"top_k": 0}, "top_k must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"inputs": {"audio": torch.ones(1)}}, "has no input audio"),
        ({"model": torch.nn.Embedding(3, 3)}, "from archdsl.load"),
    ],
)
def test_bad_calls(model, options, said):
    with pytest.raises(archdsl.UsageError, match=said):
        archdsl.generate(
            **{"model": model, "ids": [[1, 2]], "max_new_tokens": 2} | options
        )


def test_an_encoder_alone_is_refused_and_so_is_nan(model):
    with pytest.raises(archdsl.UsageError, match=r"attn1 \(Attention\) is not masked"):
        archdsl.generate(loaded(text="Ids(4) → Embed(8, 8) → Attention(2)"), [1])
    next(model.parameters()).data[1] = torch.nan
    with pytest.raises(archdsl.UsageError, match="NaN"):
        archdsl.generate(model, [1], 2)


@pytest.mark.parametrize("kernel", ["PyTorch", "oneDNN", "Numba"])
def test_each_kernel_for_rows(kernel, monkeypatch):
    force(monkeypatch, kernel)
    model = loaded(text="Ids(9) → Embed(50, 1024) → FC(1030) → Linear(50)")
    step, ids = archdsl.stepwise(model, 9), torch.randint(50, (2, 9))
    found = torch.cat([step(ids[:, :6]), step(ids[:, 6:])], 1)
    torch.testing.assert_close(found, model(ids))
