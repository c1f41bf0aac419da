"""Carry a run through its epochs, keeping its folder whole at every moment."""

import io
import json
import math
import pickle
from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from tqdm.auto import tqdm

from archdsl import files
from archdsl.analysis import runs, side_files
from archdsl.diagnostics import UsageError
from archdsl.runtime.building import build, require_values
from archdsl.runtime.weights.formats import as_safetensors
from archdsl.training import charts, provenance
from archdsl.training.augmenting import Augmented
from archdsl.training.loop import NotFinite, Trainer, freeze, score, tuned
from archdsl.training.planning import Plan
from archdsl.training.prepared import PreparedNet
from archdsl.training.provenance import starting_weights
from archdsl.training.scores import Scored, described
from archdsl.training.tasks import task_of

History = list[dict[str, float]]


def train(
    plan: Plan, folder: Path, accelerator: Accelerator, tell: Callable[[str], None]
) -> Scored:
    """Train from the folder's checkpoint, or from the start. Returns the validation scores."""
    settings, checkpoint = plan.run.settings, folder / runs.CHECKPOINT
    share = _share_of_a_batch(plan, accelerator.num_processes)
    torch.manual_seed(settings.seed)
    net = build(plan.report, accelerator.device, None)
    if settings.weights and not checkpoint.exists():
        tell(str(starting_weights(net, settings.weights)))
    fast = tuned(net, plan.report, share, len(plan.training) * settings.epochs)
    model, task, examples = (
        PreparedNet(fast, plan.report, plan.run),
        task_of(plan.run),
        plan.training,
    )
    if settings.augment:
        examples = Augmented(
            examples, has_masks=plan.run.task == "class of each position"
        )
    trainer = Trainer(
        model, task, examples, settings, accelerator, freeze(fast, settings.freeze)
    )
    history = _restore(checkpoint, net, trainer) if checkpoint.exists() else []
    require_values(net, plan.report.flat)
    accelerator.wait_for_everyone()
    if plan.specs and accelerator.is_main_process:
        plan.run.create(folder, plan.specs, plan.seen)
        if target := plan.report.target:
            side_files.copy(target.source, folder / runs.SPECS / plan.run.net.file)
    if history and accelerator.is_main_process:
        # It may have been stopped between its last checkpoint and the weights.
        _publish(folder, plan.run, net, history)

    def validate() -> tuple[Scored, float]:
        try:
            return score(model, task, plan.validation, share, accelerator)
        except NotFinite as error:
            _require_finite("validation loss", error.loss, len(history) + 1, settings)
            raise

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
            **scores.headline,
        }
        history.append(entry)
        if accelerator.is_main_process:
            _save(checkpoint, net, trainer, history)
            _publish(folder, plan.run, net, history)
        tell(
            f"{title}: loss {loss:.4f}, validation loss {validation_loss:.4f}, "
            + described(scores.headline)
        )

    scores = scores or validate()[0]
    if accelerator.is_main_process:
        charts.draw_history(history, folder)
        charts.draw_scores(scores, folder)
        checkpoint.unlink(missing_ok=True)
    if scores.baseline:
        tell(
            f"It does no better than {scores.baseline}. "
            f"Try more --epochs, or an --lr below {settings.lr:g}."
        )
    # A run of format 1 has none, if its best epoch came before it was resumed.
    if (folder / runs.BEST_WEIGHTS).exists():
        tell(
            f"The run stands for the last epoch's weights. {runs.BEST_WEIGHTS} has those of epoch "
            f"{_best_epoch(history)}, whose validation loss was lowest."
        )
    return scores


def _best_epoch(history: History) -> int:
    return int(min(history, key=lambda each: each["validation_loss"])["epoch"])


def _share_of_a_batch(plan: Plan, processes: int) -> int:
    batch, count = plan.run.settings.batch, len(plan.training)
    least = count // math.ceil(count / batch) // processes
    # A batch norm over vectors has no statistics for a single sample.
    norms = (node for node in plan.report.layers if node.kind == "BN")
    needed = 2 if any(node.x.positions * node.x.copies == 1 for node in norms) else 1
    if least < needed:
        raise UsageError(
            f"each process needs {needed} or more samples in a step, but would get {least}; raise --batch"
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
    content = as_safetensors(net.state_dict(), provenance.metadata(run))
    files.write_bytes(folder / runs.WEIGHTS, content)
    if _best_epoch(history) == len(history):
        files.write_bytes(folder / runs.BEST_WEIGHTS, content)
    files.write_text(folder / runs.HISTORY, json.dumps(history, indent=2))
