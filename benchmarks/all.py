"""Run every benchmark. Pass `--device cuda` for those that run models to use the GPU."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    for name in (
        "cold_check",
        "warm_check",
        "answers",
        "editor",
        "playground",
        "scaling",
        "memory",
        "set_up",
        "commands",
        "growth",
        "training_step",
        "optimized",
        "engines",
        "other_sizes",
        "loaded",
        "any_module",
        "generating",
    ):
        options = sys.argv[1:] if name in ("optimized", "loaded") else []
        subprocess.run(
            [sys.executable, Path(__file__).with_name(f"{name}.py"), *options],
            check=True,
        )
