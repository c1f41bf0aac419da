"""Published checkpoints against their publishers' own models, on real input."""

import pytest
import torch

import archdsl
from archdsl.runtime.examples import relative_error

pytestmark = pytest.mark.download

SENTENCES = [
    "The quick brown fox jumps over the lazy dog, then takes a nap.",
    "Sizes are never guessed.",
]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("net", "repo"),
    [("resnet18", "timm/resnet18.a1_in1k"), ("vgg16", "timm/vgg16.tv_in1k")],
)
def test_timm(net, repo, from_hub, photograph):
    import timm

    model = archdsl.load(net, weights=from_hub(repo))
    reference = timm.create_model(repo.removeprefix("timm/"), pretrained=True).eval()
    assert relative_error(model(photograph), reference(photograph)) <= 1e-4


def test_vit(from_hub, photograph, transformers):
    repo = "google/vit-base-patch16-224"
    model = archdsl.load("vit_b_16", weights=from_hub(repo))
    reference = transformers.AutoModelForImageClassification.from_pretrained(
        repo
    ).eval()
    assert relative_error(model(photograph), reference(photograph).logits) <= 1e-4


@pytest.mark.parametrize(
    ("net", "repo"),
    [
        ("gpt2", "openai-community/gpt2"),
        ("smollm2_135m", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_language_models(net, repo, from_hub, transformers):
    model = archdsl.load(net, weights=from_hub(repo))
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        repo, dtype=torch.float32
    ).eval()
    ids = transformers.AutoTokenizer.from_pretrained(repo)(
        SENTENCES[0], return_tensors="pt"
    ).input_ids
    assert relative_error(model(ids), reference(ids).logits) <= 1e-4


def test_bert_with_padding(from_hub, transformers):
    repo = "google-bert/bert-base-uncased"
    model = archdsl.load("bert_base", weights=from_hub(repo))
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    batch = tokenizer(
        SENTENCES, ["It is tired.", "Never."], padding=True, return_tensors="pt"
    )
    assert not batch.attention_mask.all()
    expected = transformers.AutoModel.from_pretrained(repo).eval()(**batch)
    found = model(batch.input_ids, batch.attention_mask, batch.token_type_ids)
    assert relative_error(found["hidden"], expected.last_hidden_state) <= 1e-4
    assert relative_error(found["pooled"], expected.pooler_output) <= 1e-4
