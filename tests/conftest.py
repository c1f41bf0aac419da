import os
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from archdsl.cli import cli

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
pytest.register_assert_rewrite("support")

# Mirrors of the hub advise an endless timeout, on which its client overflows past 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=None):
        return CliRunner().invoke(
            cli, [str(each) for each in arguments], input=stdin, catch_exceptions=False
        )

    return run


@pytest.fixture
def python(tmp_path):
    """Runs a new Python process, and returns what it printed."""

    def python(*arguments, status=0, **environment):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            cwd=tmp_path,
            env=os.environ | environment,
            check=False,
        )
        assert done.returncode == status, done.stderr.decode()
        return done.stdout.decode()

    return python


@pytest.fixture
def from_hub():
    """Skips the test if a model cannot be downloaded."""
    from huggingface_hub import hf_hub_download

    def from_hub(repo):
        try:
            hf_hub_download(repo, "model.safetensors")
        except Exception as error:  # noqa: BLE001
            pytest.skip(f"cannot download {repo}: {type(error).__name__}")
        return f"hf:{repo}"

    return from_hub


@pytest.fixture(scope="session")
def photograph():
    """A real photograph, prepared as ImageNet models expect."""
    from sklearn.datasets import load_sample_image
    from torchvision.models import ResNet50_Weights

    image = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)
    return ResNet50_Weights.IMAGENET1K_V1.transforms()(image)[None]
