"""The passes over the data, in one process or in several."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object
from torch import Tensor, distributed, nn

from archdsl.analysis.report import Report
from archdsl.analysis.runs import Settings
from archdsl.diagnostics import UsageError
from archdsl.runtime.examples import placement
from archdsl.runtime.tuning import optimize
from archdsl.runtime.tuning.layout import channels_last_devices
from archdsl.training.images import Images

_PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}
# Below these, timing each layer's kernels takes longer than it saves.
_MACS_WORTH_TUNING = 1e8
_TOTAL_MACS_WORTH_TUNING = 3e12
_LONGEST_PREPARATION = timedelta(days=7)


def accelerator_for(precision: str) -> Accelerator:
    cpu = not torch.cuda.is_available()
    if cpu and precision == "float16":
        raise UsageError("float16 needs a GPU; use bfloat16")
    return Accelerator(cpu=cpu, mixed_precision=_PRECISIONS[precision])


@contextmanager
def preparing(accelerator: Accelerator, main_first: bool = False) -> Iterator[None]:
    """At the end of the block the processes wait for each other, far beyond the usual timeout.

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


class Trainer:
    """AdamW on a one-cycle schedule. An epoch's randomness depends only on the seed and its number."""

    def __init__(
        self,
        model: nn.Module,
        images: Images,
        settings: Settings,
        accelerator: Accelerator,
    ) -> None:
        self.steps = ceil(len(images) / settings.batch)
        self._images, self._seed, self._accelerator = images, settings.seed, accelerator
        optimiser = torch.optim.AdamW(
            model.to(accelerator.device).parameters(), fused=True
        )
        # The schedule needs a few steps, so that the rate can both rise and fall.
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, settings.lr, total_steps=max(self.steps * settings.epochs, 4)
        )
        self._model, self._optimiser = accelerator.prepare(model, optimiser)
        self._parts = {"optimiser": self._optimiser, "schedule": self._schedule}
        if accelerator.scaler:
            self._parts["scaler"] = accelerator.scaler

    def epoch(self, number: int) -> Iterator[Tensor]:
        """Yields this process's summed loss at each step."""
        rank, processes = (
            self._accelerator.process_index,
            self._accelerator.num_processes,
        )
        torch.manual_seed(hash((self._seed, number)))
        order = torch.randperm(len(self._images))
        torch.manual_seed(hash((self._seed, number, rank)))
        self._model.train()
        # Equal batches, since a last one of a few samples would upset BN.
        for batch in order.tensor_split(self.steps):
            pixels, labels = self._images.batch(
                batch[rank::processes], self._accelerator.device
            )
            loss = F.cross_entropy(self._model(pixels), labels, reduction="sum")
            # Accelerate's wrapper would inspect a signature at each call.
            self._schedule.optimizer.zero_grad()
            self._accelerator.backward(loss * (processes / len(batch)))
            self._optimiser.step()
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
def predict(
    model: nn.Module, images: Images, batch: int, accelerator: Accelerator
) -> Tensor:
    """The logits of each image once, in order. The processes' shares are unequal rather than padded."""
    model.eval()
    share = torch.arange(len(images)).tensor_split(accelerator.num_processes)[
        accelerator.process_index
    ]
    logits = [
        model(images.batch(indices, accelerator.device)[0]).float().cpu()
        for indices in share.split(batch)
        if len(indices)
    ]
    return torch.cat(gather_object(logits))
