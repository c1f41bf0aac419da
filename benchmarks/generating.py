"""Time `generate` against that of transformers, on published weights."""

import argparse

import torch
import transformers
from common import machine, ms, race, show

import archdsl

PROMPT, NEW = 128, 64
NETS = {
    "gpt2": "openai-community/gpt2",
    "smollm2_135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def row(net: str, name: str, batch: int) -> list[object]:
    ours = archdsl.load(net, weights=f"hf:{name}")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32
    )
    theirs.generation_config.eos_token_id = None
    ids = torch.randint(10_000, (batch, PROMPT), generator=torch.manual_seed(0))
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    contenders = {
        "archdsl": lambda: archdsl.generate(ours, ids, NEW),
        "transformers": lambda: theirs.generate(ids, max_new_tokens=NEW, **options),
    }
    is_same = torch.equal(*(each() for each in contenders.values()))
    own, peer = race(contenders, least=3).values()
    return [net, batch, ms(own), ms(peer), f"{peer / own:.2f}×", is_same]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    batch = parser.parse_args().batch
    transformers.logging.set_verbosity_error()
    header = ["Net", "Batch", "archdsl", "transformers", "Speed-up", "Same tokens"]
    rows = [row(net, name, batch) for net, name in NETS.items()]
    show(f"{NEW} tokens after {PROMPT}, in ms, on {machine()}", [header, *rows])


if __name__ == "__main__":
    main()
