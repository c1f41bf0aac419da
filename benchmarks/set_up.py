"""How long `optimize` takes on ResNet-50 in a new process, with empty caches and then with full ones."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import show

SCRIPT = """
import sys, time, archdsl
model = archdsl.load("resnet50")
start = time.perf_counter()
archdsl.optimize(model, batch=int(sys.argv[1]))
print(f"{time.perf_counter() - start:.1f}")
"""

if __name__ == "__main__":
    rows = [["Batch", "First use, s", "With kernels compiled, s", "Again, s"]]
    for batch in ("1", "8"):
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {
                "XDG_CACHE_HOME": folder,
                "NUMBA_CACHE_DIR": folder,
            }
            command = [sys.executable, "-c", SCRIPT, batch]
            run = partial(subprocess.check_output, command, env=environment, text=True)
            first = run()
            for choices in Path(folder).rglob("tuning-*.json"):
                choices.unlink()
            rows.append([batch, *map(str.strip, (first, run(), run()))])
    show("optimize(resnet50), imports included", rows)
