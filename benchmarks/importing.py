"""Import each model of a corpus, load its checkpoint file into the saved spec, and compare their outputs."""

import argparse
import importlib
import multiprocessing
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import corpora
import psutil
import torch
from torch import Tensor, nn

import archdsl
from archdsl.analysis.checker import input_graph
from archdsl.layers import DType
from archdsl.runtime.examples import relative_error, results

# Import uses batches of 2 and 3, and none of these sizes.
BATCH = 4
RESIZINGS = (lambda n: n + n // 4 + 2, lambda n: n - 32, lambda n: n - 3)
MOST_SECONDS = 600
MOST_MEMORY = psutil.virtual_memory().total // 2


class Outcome(NamedTuple):
    kind: str
    """One of counts, refused, not loaded, WRONG and crashed."""
    details: str
    warned: bool = False


class Disagreement(Exception):
    """The spec computes something else than the model."""


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


def inputs_for(
    model: nn.Module, input: Any, resize: Callable[[int], int] = lambda n: n
) -> list[Tensor]:
    """Random values. A mask hides the ends of the samples, where the ids are then padding."""
    inputs = []
    for each in input_graph(input).inputs:
        shape = each.tensor.shape
        channels = shape[: len(shape) > 1]
        shape = (BATCH, *channels, *map(resize, shape[len(channels) :]))
        if each.tensor.dtype is DType.INTEGER:
            vocab = model.config.get_text_config().vocab_size
            inputs.append(torch.randint(vocab, shape))
        else:
            inputs.append(torch.randn(shape))
    if "attention_mask" in input:
        named = dict(zip(input, inputs))
        ids, mask = named["input_ids"], named["attention_mask"]
        lengths = ids.shape[1] - torch.arange(BATCH)
        mask.copy_(torch.arange(ids.shape[1]) < lengths[:, None])
        ids.masked_fill_(mask == 0, model.config.pad_token_id or 0)
    return inputs


def run(model: nn.Module, input: Any, inputs: list[Tensor]) -> Any:
    inputs = [x.clone() for x in inputs]
    if isinstance(input, Mapping):
        return model(**dict(zip(input, inputs)))
    return model(*inputs)


def perturb(model: nn.Module, input: Any) -> None:
    """Leave no weight at zero or one, and give the statistics the scale of what they meet.

    With their first statistics, deep nets forget their input or overflow.
    """
    for x in model.parameters():
        if x.requires_grad:
            is_constant = x.min() == x.max()
            x.add_(torch.randn_like(x) * (0.05 if is_constant else 0.2 * x.std()))

    def calibrate(norm: nn.Module, given: tuple[Tensor, ...]) -> None:
        power = float(given[0].square().mean()) or 1
        norm.running_mean.normal_(0, 0.1 * power**0.5)
        norm.running_var.uniform_(0.7 * power, 1.3 * power)

    hooks = [
        norm.register_forward_pre_hook(calibrate)
        for norm in model.modules()
        if getattr(norm, "running_mean", None) is not None
    ]
    if hooks:
        run(model, input, [x[:1] for x in inputs_for(model, input)])
    for hook in hooks:
        hook.remove()


def checkpoint(model: nn.Module, folder: Path) -> Path:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
        return folder / "model.safetensors"
    torch.save(model.state_dict(), folder / "model.pt")
    return folder / "model.pt"


def compare(found: Any, expected: Any, where: str, is_partial: bool) -> None:
    """A spec `is_partial` if it says that it leaves some of the model's outputs out."""
    if isinstance(found, Mapping) and isinstance(expected, Mapping):
        names = [name for name, y in expected.items() if results(y)]
        if set(names) == set(found):
            found = [found[name] for name in names]
    found, expected = results(found), results(expected)
    if is_partial and found:
        expected = [min(expected, key=partial(relative_error, y)) for y in found]
    if len(found) != len(expected):
        raise Disagreement(f"{len(found)} outputs for the model's {len(expected)}")
    for ours, theirs in zip(found, expected):
        if not theirs.isfinite().all():
            raise OverflowError("the model's own outputs are not finite")
        # An output that hardly depends on the input is held to more digits.
        spread = relative_error(theirs.roll(1, 0), theirs)
        tolerance = min(max(spread / 10, 1e-5), 1e-3)
        if (error := relative_error(ours, theirs)) > tolerance:
            raise Disagreement(f"off by {error:.1e} {where}")


def agreement(net: nn.Module, model: nn.Module, input: Any, is_partial: bool) -> str:
    """Which sizes the spec was seen to take. Raises `Disagreement`."""
    inputs, where = inputs_for(model, input), f"on a batch of {BATCH}"
    expected = run(model, input, inputs)
    try:
        found = net(*inputs)
    except Exception as error:
        raise Disagreement(f"fails {where}: {first_line(error)}") from error
    compare(found, expected, where, is_partial)
    sizes = "one size like the model"
    for resize in RESIZINGS:
        # Either may refuse a size, in any way.
        try:
            inputs = inputs_for(model, input, resize)
            expected = run(model, input, inputs)
            sizes = "one size"
            found = net(*inputs)
        except Exception:  # noqa: BLE001, S112
            continue
        compare(found, expected, f"at {list(inputs[0].shape)}", is_partial)
        return "any size"
    return sizes


def survey(model: nn.Module, input: Any, folder: Path) -> Outcome:
    try:
        spec = archdsl.from_module(model, input)
    except archdsl.ImportRefused as refusal:
        return Outcome("refused", first_line(refusal))
    if spec.faults:
        return Outcome("refused", first_line(spec.faults[0]))
    path = folder / "spec" / "net.arch"
    path.parent.mkdir()
    spec.save(path)
    is_partial = "outputs are left out" in spec
    with torch.no_grad():
        # Only now, so that weights which import wrote into the spec are found out.
        perturb(model, input)
        file = checkpoint(model, folder)
        try:
            with warnings.catch_warnings(record=True) as caught:
                net = archdsl.load(path, weights=file)
            kind, verdict = "counts", agreement(net, model, input, is_partial)
        except (archdsl.WeightsError, archdsl.SpecError) as error:
            kind, verdict = "not loaded", " ".join(str(error).split())[:300]
        except Disagreement as error:
            kind, verdict = "WRONG", str(error)
    details = [
        f"{len(spec.splitlines())} lines",
        "by name" if spec.map is None else "by map",
        verdict,
        *["some outputs left out"] * is_partial,
        *(f"warning: {first_line(each)}" for each in spec.warnings),
        *(f"warning on loading: {first_line(each.message)}" for each in caught),
    ]
    return Outcome(kind, ", ".join(details), bool(spec.warnings or caught))


def work(corpus: str, name: str, pick: int, folder: Path, pipe: Connection) -> None:
    torch.manual_seed(0)
    try:
        if corpus == "transformers":
            importlib.import_module("transformers").logging.disable_progress_bar()
            example = corpora.transformer(name, pick)
        else:
            makers = {
                "timm": corpora.timm_model,
                "torchvision": corpora.torchvision_model,
            }
            example = makers[corpus](name)
        pipe.send(survey(*example, folder))
    except Exception as error:  # noqa: BLE001
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(last.filename).name}:{last.lineno}"
        what = f"{type(error).__name__} at {place}: {first_line(error)}"
        pipe.send(Outcome("crashed", what))


def isolated(corpus: str, name: str, pick: int) -> Outcome:
    """Survey a model in a process of its own, which is ended if it takes too much."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.Process(
            target=work, args=(corpus, name, pick, Path(folder), theirs)
        )
        process.start()
        theirs.close()
        end = time.monotonic() + MOST_SECONDS
        try:
            while not ours.poll(0.2):
                if psutil.Process(process.pid).memory_info().rss > MOST_MEMORY:
                    return Outcome("crashed", f"over {MOST_MEMORY / 2**30:.0f} GiB")
                if time.monotonic() > end:
                    return Outcome("crashed", f"over {MOST_SECONDS} s")
            return ours.recv()
        except (EOFError, psutil.NoSuchProcess):
            return Outcome("crashed", "its process died")
        finally:
            process.kill()
            process.join()


def members(corpus: str, names: list[str], pick: int, shard: slice) -> Iterator[str]:
    if corpus == "transformers":
        yield from (names or corpora.TEXT + corpora.VISION_AND_AUDIO)[shard]
    elif corpus == "torchvision":
        yield from (names or corpora.torchvision_names())[shard]
    else:
        families = corpora.timm_families()
        for name in (names or families)[shard]:
            if member := corpora.timm_member(name, pick) if name in families else name:
                yield member


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=["timm", "transformers", "torchvision"])
    parser.add_argument("names", nargs="*", help="only these models, or timm families")
    parser.add_argument("--pick", type=int, choices=[0, 1], default=0)
    parser.add_argument("--shard", default="0/1", help="1/3 is the second of three")
    given = parser.parse_intermixed_args()
    first, step = map(int, given.shard.split("/"))
    shard = slice(first, None, step)

    # Each model's process then starts with the libraries loaded.
    library = given.corpus.replace("transformers", "transformers.modeling_utils")
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["archdsl.importing", library])

    tally: Counter[str] = Counter()
    warned = 0
    for name in members(given.corpus, given.names, given.pick, shard):
        start = time.perf_counter()
        outcome = isolated(given.corpus, name, given.pick)
        seconds = time.perf_counter() - start
        print(f"{name}: {seconds:.1f} s, {outcome.kind}: {outcome.details}", flush=True)
        tally[outcome.kind] += 1
        warned += outcome.warned
    share = tally["counts"] / max(tally.total(), 1)
    rest = (
        f"{tally[kind]} {kind}"
        for kind in ("refused", "not loaded", "WRONG", "crashed")
    )
    print(f"{tally['counts']} of {tally.total()} count ({share:.0%})")
    print(*rest, f"{warned} warned", sep=", ")


if __name__ == "__main__":
    main()
