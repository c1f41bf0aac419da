"""Continue sequences of token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import listed
from archdsl.graph import Graph
from archdsl.layers import DType
from archdsl.runtime import examples
from archdsl.runtime.stepping.form import Stepwise, loaded_model, open_inputs


class Sampler(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None
    generator: torch.Generator | None

    def check(self) -> None:
        if not self.temperature >= 0:
            raise UsageError(f"temperature must be 0 or more, not {self.temperature!r}")
        if self.top_k is not None and (type(self.top_k) is not int or self.top_k < 1):
            raise UsageError(
                f"top_k must be a whole number of 1 or more, not {self.top_k!r}"
            )
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")

    def __call__(self, logits: Tensor) -> Tensor:
        best, tokens = logits.max(-1)
        if not best.isfinite().all():
            raise UsageError("the model gives NaN or infinite logits")
        if not self.temperature:
            return tokens
        scaled = (logits.float() - best[:, None]) / self.temperature
        if self.top_k:
            least = scaled.topk(min(self.top_k, scaled.size(-1))).values[:, -1:]
            scaled = scaled.masked_fill(scaled < least, -torch.inf)
        shares = scaled.softmax(-1)
        if self.top_p:
            falling, order = shares.sort(descending=True)
            is_past = falling.cumsum(-1) - falling >= self.top_p
            shares = shares.scatter(-1, order, falling.masked_fill(is_past, 0))
        return shares.multinomial(1, generator=self.generator)[:, 0]


def generate(
    model: nn.Module,
    ids: Any,
    max_new_tokens: int = 64,
    *,
    mask: Any = None,
    stop: int | Sequence[int] = (),
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: torch.Generator | None = None,
    inputs: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """The prompts `ids`, each followed by its continuation.

    It takes the likeliest token, unless `temperature`, `top_k` or `top_p` is given. `mask` is 0 where
    a prompt is padded. A sequence ends with a token in `stop`, which then fills the rest of its row.
    `inputs` has the model's other inputs by name, such as an encoder's.
    """
    if temperature is None:
        temperature = float(top_k is not None or top_p is not None)
    sampler = Sampler(temperature, top_k, top_p, generator)
    sampler.check()
    if type(max_new_tokens) is not int or max_new_tokens < 0:
        raise UsageError(
            f"max_new_tokens must be a whole number, not {max_new_tokens!r}"
        )
    plain, origin = loaded_model(model)
    is_mask = _masks_among_open(origin.graph, inputs or {})
    given = _ids(ids, examples.placement(plain)[0])
    prompts = torch.atleast_2d(given)
    tokens, lengths = _unpadded(prompts, mask)
    if not max_new_tokens:
        return given.clone()
    length = int(lengths.max()) + max_new_tokens - 1
    form = Stepwise(model, length, inputs or {}, last_only=True)

    def choose(piece: Tensor) -> Tensor:
        return sampler(
            _logits(form(*(torch.ones_like(piece) if x else piece for x in is_mask)))
        )

    stops = torch.as_tensor(stop, dtype=torch.long, device=prompts.device).flatten()
    with torch.inference_mode():
        new = _continuations(choose, tokens, lengths, max_new_tokens, stops)
    whole = torch.cat([prompts, new], 1)
    return whole if given.dim() == 2 else whole[0]


def _masks_among_open(graph: Graph, given: Mapping[str, Tensor]) -> list[bool]:
    """For each input that is not given, whether it is a mask of the ids, or the ids themselves."""
    sequences = open_inputs(graph, given)
    others = [x for x in sequences if "mask" not in x.name]
    if len(others) != 1:
        names = listed(x.name for x in sequences)
        raise UsageError(
            f"give all but the ids and their mask in `inputs`; now it lacks {names}"
        )
    (x,) = others
    if x.tensor.dtype is not DType.INTEGER or len(x.shape) != 1:
        raise UsageError(
            f"generate needs a net that takes token ids, not {x.tensor.describe()}; use archdsl.stepwise"
        )
    return [each is not x for each in sequences]


def _ids(ids: Any, device: torch.device) -> Tensor:
    try:
        given = torch.as_tensor(ids, device=device)
    except (ValueError, TypeError, RuntimeError):
        raise UsageError(
            "ids must be a tensor or lists of token ids; pad prompts to one length, and give `mask`"
        ) from None
    if given.dim() not in (1, 2) or not given.numel() or given.is_floating_point():
        raise UsageError(
            f"ids must be integers shaped [batch, length] or [length], not {given.dtype} {list(given.shape)}"
        )
    return given.long()


def _unpadded(prompts: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    """Each prompt moved to the start of its row, and their lengths."""
    given = torch.ones_like(prompts) if mask is None else torch.as_tensor(mask)
    is_real = torch.atleast_2d(given).to(prompts.device) != 0
    if is_real.shape != prompts.shape:
        raise UsageError(
            f"mask has the shape {list(given.shape)}, but ids has {list(prompts.shape)}"
        )
    if not is_real.any(1).all():
        raise UsageError("mask leaves a prompt without any token")
    order = (~is_real).byte().argsort(dim=1, stable=True)
    return prompts.gather(1, order), is_real.sum(1)


def _logits(output: Any) -> Tensor:
    if isinstance(output, dict):
        if "logits" not in output:
            raise UsageError(
                f"the net gives {listed(output)}; name one of its outputs `logits`"
            )
        output = output["logits"]
    logits: Tensor = output.flatten(1)
    if logits.size(1) != max(output.shape[1:]):
        raise UsageError(
            f"the net gives {list(output.shape[1:])} for a position, not one logit for each token"
        )
    return logits


def _continuations(
    choose: Any, prompts: Tensor, lengths: Tensor, most: int, stops: Tensor
) -> Tensor:
    """All rows are at one position, so the net sees no padding. Longer prompts are read meanwhile."""
    position = int(lengths.min())
    piece, columns = prompts[:, :position], []
    counts, is_done = (
        torch.zeros_like(lengths),
        torch.zeros_like(lengths, dtype=torch.bool),
    )
    while not is_done.all():
        token, is_reading = choose(piece), position < lengths
        if position < prompts.size(1):
            token = torch.where(is_reading, prompts[:, position], token)
        is_new = ~(is_reading | is_done)
        counts += is_new
        is_done |= is_new & (torch.isin(token, stops) | (counts == most))
        columns.append(token)
        piece, position = token[:, None], position + 1
    # Past its end, a row repeats its last token.
    places = torch.arange(int(counts.max()), device=counts.device).minimum(
        counts[:, None] - 1
    )
    return torch.stack(columns, 1).gather(
        1, places + (lengths - lengths.min())[:, None]
    )
