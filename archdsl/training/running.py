"""Carry a run through its epochs, keeping its folder whole at every moment."""

import io
import json
import math
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from tqdm.auto import tqdm

from archdsl import files
from archdsl.analysis import runs, side_files
from archdsl.diagnostics import UsageError
from archdsl.runtime.building import build, require_values
from archdsl.runtime.weights import WeightsReport, load_weights
from archdsl.training import charts, provenance
from archdsl.training.classifier import Classifier
from archdsl.training.loop import Trainer, predict, tuned
from archdsl.training.planning import Plan
from archdsl.training.scores import Scores

History = list[dict[str, float]]


def train(
    plan: Plan, folder: Path, accelerator: Accelerator, tell: Callable[[str], None]
) -> Scores:
    """Train from the folder's checkpoint, or from the start. Returns the validation scores."""
    settings, checkpoint = plan.run.settings, folder / runs.CHECKPOINT
    share = _share_of_a_batch(plan, accelerator.num_processes)
    torch.manual_seed(settings.seed)
    net = build(plan.report, accelerator.device, None)
    if settings.weights and not checkpoint.exists():
        tell(str(starting_weights(net, settings.weights)))
    fast = tuned(net, plan.report, share, len(plan.training) * settings.epochs)
    model = Classifier(fast, plan.report, plan.run.preprocessing)
    trainer = Trainer(model, plan.training, settings, accelerator)
    history = _restore(checkpoint, net, trainer) if checkpoint.exists() else []
    require_values(net, plan.report.flat)
    accelerator.wait_for_everyone()
    if plan.specs and accelerator.is_main_process:
        plan.run.create(folder, plan.specs, plan.seen)
        if target := plan.report.target:
            side_files.copy(target.source, folder / runs.SPECS / plan.run.net.file)

    def validate() -> tuple[Scores, float]:
        logits = predict(model, plan.validation, share, accelerator)
        loss = F.cross_entropy(logits, plan.validation.labels).item()
        _require_finite("validation loss", loss, len(history) + 1, settings)
        return Scores(logits, plan.validation.labels, plan.run.classes), loss

    scores = None
    for number in range(len(history), settings.epochs):
        title = f"Epoch {number + 1}/{settings.epochs}"
        steps = tqdm(
            trainer.epoch(number),
            title,
            trainer.steps,
            leave=False,
            disable=None if accelerator.is_main_process else True,
        )
        loss = accelerator.reduce(torch.stack(list(steps)).sum(), "sum").item() / len(
            plan.training
        )
        _require_finite("loss", loss, number + 1, settings)
        scores, validation_loss = validate()
        entry = {
            "epoch": number + 1,
            "loss": loss,
            "validation_loss": validation_loss,
            "accuracy": scores.accuracy,
        }
        history.append(entry)
        if accelerator.is_main_process:
            _save(checkpoint, net, trainer, history)
            _publish(folder, plan.run, net, history)
        tell(
            f"{title}: loss {loss:.4f}, validation loss {validation_loss:.4f}, "
            f"accuracy {scores.accuracy:.2%}"
        )

    if scores is None:
        # It was stopped after its last checkpoint, perhaps before the weights were written.
        scores, _ = validate()
        if accelerator.is_main_process:
            _publish(folder, plan.run, net, history)
    if accelerator.is_main_process:
        charts.draw_history(history, folder)
        charts.draw_scores(scores, folder)
        checkpoint.unlink(missing_ok=True)
    if scores.is_no_better_than_guessing:
        tell(
            "It does no better than always giving one class. "
            f"Try more --epochs, or an --lr below {settings.lr:g}."
        )
    return scores


def starting_weights(net: nn.Module, weights: str) -> WeightsReport:
    with warnings.catch_warnings():
        # The caller gets the report, which says all that this warning does.
        warnings.filterwarnings("ignore", "Loaded .* matched by")
        return load_weights(net, weights)


def _share_of_a_batch(plan: Plan, processes: int) -> int:
    batch, count = plan.run.settings.batch, len(plan.training)
    least = count // math.ceil(count / batch) // processes
    # A batch norm over vectors has no statistics for a single sample.
    norms = (node for node in plan.report.layers if node.kind == "BN")
    needed = 2 if any(node.x.positions * node.x.copies == 1 for node in norms) else 1
    if least < needed:
        raise UsageError(
            f"each process needs {needed} or more images in a step, but would get {least}; raise --batch"
        )
    return math.ceil(min(batch, count) / processes)


def _require_finite(
    name: str, loss: float, epoch: int, settings: runs.Settings
) -> None:
    if not math.isfinite(loss):
        raise UsageError(
            f"the {name} became {loss} in epoch {epoch}; "
            f"try an --lr below {settings.lr:g}, with another --out"
        )


def _save(checkpoint: Path, net: nn.Module, trainer: Trainer, history: History) -> None:
    # Given a file, PyTorch reports a full disk as a failed assertion, without the cause.
    content = io.BytesIO()
    torch.save(
        {"net": net.state_dict(), "trainer": trainer.state_dict(), "history": history},
        content,
    )
    files.write_bytes(checkpoint, content.getbuffer())


def _restore(checkpoint: Path, net: nn.Module, trainer: Trainer) -> History:
    try:
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        net.load_state_dict(state["net"])
        trainer.load_state_dict(state["trainer"])
    except (OSError, EOFError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
        raise UsageError(f"cannot resume from {checkpoint}: {error}") from None
    return list(state["history"])


def _publish(folder: Path, run: runs.Run, net: nn.Module, history: History) -> None:
    # Each is copied, because safetensors refuses tensors that share memory.
    weights = {
        name: each.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, each in net.state_dict().items()
    }
    content = safetensors.torch.save(weights, provenance.metadata(run))
    files.write_bytes(folder / runs.WEIGHTS, content)
    files.write_text(folder / runs.HISTORY, json.dumps(history, indent=2))
