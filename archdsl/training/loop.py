"""The passes over the data, in one process or in several."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from math import ceil, isfinite
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object
from torch import Tensor, distributed, nn

from archdsl.analysis.report import Report
from archdsl.analysis.runs import Settings
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed
from archdsl.runtime.examples import placement
from archdsl.runtime.tuning import optimize
from archdsl.runtime.tuning.layout import channels_last_devices
from archdsl.runtime.weights.patterns import is_named
from archdsl.training.examples import Examples
from archdsl.training.scores import Scored
from archdsl.training.tasks import Task

_PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}
# Below these, timing each layer's kernels takes longer than it saves.
_MACS_WORTH_TUNING = 1e8
_TOTAL_MACS_WORTH_TUNING = 3e12
_LONGEST_PREPARATION = timedelta(days=7)


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def accelerator_for(precision: str) -> Accelerator:
    # Several processes cannot share Apple's GPU.
    cpu = best_device() == "cpu" or (
        best_device() == "mps" and int(os.environ.get("WORLD_SIZE", "1")) > 1
    )
    if cpu and precision == "float16":
        raise UsageError("float16 needs a GPU; use bfloat16")
    return Accelerator(cpu=cpu, mixed_precision=_PRECISIONS[precision])


@contextmanager
def preparing(accelerator: Accelerator, main_first: bool = False) -> Iterator[None]:
    """A block of slow work before training.

    At the end of the block the processes wait for each other, far beyond the usual timeout.

    With `main_first`, one process of each machine runs it before the others, as a download needs.
    """
    if accelerator.num_processes == 1:
        yield
        return
    group: Any = distributed.new_group(timeout=_LONGEST_PREPARATION)
    # NCCL connects at a group's first use, and that has the usual timeout.
    distributed.barrier(group)
    if main_first and not accelerator.is_local_main_process:
        distributed.barrier(group)
    yield
    if main_first and accelerator.is_local_main_process:
        distributed.barrier(group)
    distributed.barrier(group)
    distributed.destroy_process_group(group)


def leave(accelerator: Accelerator) -> None:
    """End the process group. Models are freed first: Gloo's threads live while any refers to it."""
    accelerator.free_memory()
    accelerator.end_training()


def tuned(net: nn.Module, report: Report, batch: int, samples: int) -> nn.Module:
    """A form of the net, with the same weights, that is quick for training on this many samples."""
    macs = report.macs or 0
    if macs >= _MACS_WORTH_TUNING:
        pays = macs * samples >= _TOTAL_MACS_WORTH_TUNING
        return optimize(net, batch, training=True) if pays else net
    if placement(net)[0].type not in channels_last_devices(net):
        return net
    # In small nets channels-last costs nothing to set up, and its pooling is quicker.
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
    return net


def freeze(net: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    """Stops the named weights from learning. Returns the norms among them, whose statistics must stay too."""
    known = [
        name
        for name, _ in (
            *net.named_parameters(remove_duplicate=False),
            *net.named_buffers(),
        )
    ]
    for name in names:
        if not any(is_named(each, [name]) for each in known):
            tops = list(dict.fromkeys(each.partition(".")[0] for each in known))
            raise UsageError(
                f"--freeze names {name!r}, but the net's weights are under {listed(abridged(tops, 12))}"
            )
    for name, weight in net.named_parameters(remove_duplicate=False):
        if is_named(name, names):
            weight.requires_grad_(False)
    if not any(weight.requires_grad for weight in net.parameters()):
        raise UsageError("--freeze leaves nothing to train")
    return [
        module
        for name, module in net.named_modules()
        if getattr(module, "running_mean", None) is not None and is_named(name, names)
    ]


class Trainer:
    """AdamW on a one-cycle schedule. An epoch's randomness depends only on the seed and its number."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        examples: Examples,
        settings: Settings,
        accelerator: Accelerator,
        frozen_norms: Sequence[nn.Module] = (),
    ) -> None:
        self.steps = ceil(len(examples) / settings.batch)
        self._task, self._examples, self._frozen_norms = task, examples, frozen_norms
        self._seed, self._accelerator = settings.seed, accelerator
        # Not wrapped by Accelerate, whose step and backward each search for a package at every call.
        self._optimiser = torch.optim.AdamW(
            model.to(accelerator.device).parameters(), fused=True
        )
        self._scaler = accelerator.scaler or torch.GradScaler(enabled=False)
        # The schedule needs a few steps, so that the rate can both rise and fall.
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(
            self._optimiser,
            settings.lr,
            total_steps=max(self.steps * settings.epochs, 4),
        )
        self._model = accelerator.prepare(model)
        self._parts: dict[str, Any] = {
            "optimiser": self._optimiser,
            "schedule": self._schedule,
        }
        if accelerator.scaler:
            self._parts["scaler"] = accelerator.scaler

    def epoch(self, number: int) -> Iterator[Tensor]:
        """Yields this process's summed loss at each step."""
        rank, processes = (
            self._accelerator.process_index,
            self._accelerator.num_processes,
        )
        torch.manual_seed(hash((self._seed, number)))
        order = torch.randperm(len(self._examples))
        torch.manual_seed(hash((self._seed, number, rank)))
        self._model.train()
        for norm in self._frozen_norms:
            norm.eval()
        # Equal batches, since a last one of a few samples would upset BN.
        for batch in order.tensor_split(self.steps):
            inputs, target = self._examples.batch(batch[rank::processes]).to(
                self._accelerator.device
            )
            assert target is not None
            loss = self._task.loss(self._model(*inputs), target)
            self._optimiser.zero_grad()
            self._scaler.scale(loss * (processes / len(batch))).backward()
            self._scaler.step(self._optimiser)
            self._scaler.update()
            self._schedule.step()
            yield loss.detach()
        # DDP evens out BN's statistics before a step, but not after the last.
        for buffer in self._model.buffers() if processes > 1 else ():
            broadcast(buffer)

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state[name])


@torch.no_grad()
def score(
    model: nn.Module,
    task: Task,
    examples: Examples,
    batch: int,
    accelerator: Accelerator,
) -> tuple[Scored, float]:
    """The scores and the mean loss.

    Each sample counts once: the processes' shares are unequal rather than padded.
    """
    model.eval()
    shares = torch.arange(len(examples)).tensor_split(accelerator.num_processes)
    tally, loss = None, 0.0
    for indices in filter(len, shares[accelerator.process_index].split(batch)):
        given = examples.batch(indices)
        assert given.target is not None
        output = model(*given.to(accelerator.device).inputs).float().cpu()
        tally, loss = (
            task.tally(tally, output, given.target),
            loss + float(task.loss(output, given.target)),
        )
    tallies, losses = zip(*gather_object([(tally, loss)]))
    mean = sum(losses) / len(examples)
    if not isfinite(mean):
        raise NotFinite(mean)
    return task.scores([each for each in tallies if each is not None]), mean


class NotFinite(UsageError):
    def __init__(self, loss: float) -> None:
        super().__init__(
            "the net's outputs are not all finite, so they cannot be scored"
        )
        self.loss = loss
