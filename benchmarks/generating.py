"""Time `generate` against that of transformers, on published weights.

llama.cpp is timed too, if its `llama-batched-bench` is on the path. That needs the `gguf` package.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import torch
import transformers
from common import machine, ms, race, show

import archdsl

PROMPT, NEW = 128, 64
NETS = {
    "gpt2": "openai-community/gpt2",
    "smollm2_135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def write_gguf(model: torch.nn.Module, path: Path) -> None:
    """In float32 and without a tokenizer, which is all that timing needs."""
    import gguf

    config, is_gpt2 = model.config, model.config.model_type == "gpt2"
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if is_gpt2:
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers
    )
    for key, weight in model.named_parameters():
        values = weight.t() if is_gpt2 and ".c_" in key else weight
        writer.add_tensor(
            names.get_name(key, (".weight", ".bias")),
            values.detach().contiguous().numpy(),
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(model: torch.nn.Module, batch: int) -> str:
    """By its own benchmark, which leaves out choosing the tokens."""
    if not (program := shutil.which("llama-batched-bench")):
        return "–"
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, path := Path(folder, "model.gguf"))
        threads = torch.get_num_threads()
        options = f"-npp {PROMPT} -ntg {NEW - 1} -npl {batch},{batch},{batch} -t {threads} -c 2048"
        command = [program, "-m", path, *options.split(), "--output-format", "jsonl"]
        lines = subprocess.run(
            command, capture_output=True, text=True, check=True
        ).stdout.splitlines()
    return ms(median(json.loads(line)["t"] for line in lines if line.startswith("{")))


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
    return [
        net,
        batch,
        ms(own),
        ms(peer),
        f"{peer / own:.2f}×",
        is_same,
        llama_cpp(theirs, batch),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    batch = parser.parse_args().batch
    transformers.logging.set_verbosity_error()
    header = [
        "Net",
        "Batch",
        "archdsl",
        "transformers",
        "Speed-up",
        "Same tokens",
        "llama.cpp",
    ]
    rows = [row(net, name, batch) for net, name in NETS.items()]
    show(f"{NEW} tokens after {PROMPT}, in ms, on {machine()}", [header, *rows])


if __name__ == "__main__":
    main()
