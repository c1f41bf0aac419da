"""Build the playground, a static site, from this checkout. It needs Node.js 20 or later."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import webbrowser
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from runpy import run_path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
RUNTIME = [
    "pyodide/pyodide.mjs",
    "pyodide/pyodide.asm.mjs",
    "pyodide/pyodide.asm.wasm",
    "pyodide/pyodide-lock.json",
    "@astral-sh/ruff-wasm-web/ruff_wasm_bg.wasm",
]
# Each becomes a zip file. The page fetches the second only for the cost formulas.
LIBRARIES = {
    "checker": ["jinja2", "lark", "platformdirs"],
    "formulas": ["sympy"],
}
MARK = ".archdsl-playground"


def run(folder, program, *arguments):
    found = shutil.which(program) or sys.exit(
        f"{program} is missing; install Node.js 20 or later"
    )
    if subprocess.run(
        [found, *map(str, arguments)], cwd=folder, check=False
    ).returncode:
        sys.exit(f"{program} {arguments[0]} failed")


def install(names, target, modules):
    """The libraries' wheels for the Python that runs in the browser."""
    pyodide = json.loads((modules / "pyodide/pyodide-lock.json").read_bytes())["info"]
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
        "dependencies"
    ]
    run(
        ROOT,
        sys.executable,
        *[
            "-m",
            "pip",
            "install",
            "--quiet",
            "--disable-pip-version-check",
            "--no-compile",
        ],
        f"--target={target}",
        "--only-binary=:all:",
        f"--python-version={pyodide['python']}",
        f"--platform=pyemscripten_{pyodide['abi_version']}_wasm32",
        # MarkupSafe has no wheel for it, and works without its compiled part.
        "--platform=manylinux_2_28_x86_64",
        *(each for each in wanted if re.match(r"[\w-]+", each)[0] in names),
    )


def menu():
    """A lesson's first line is its title."""
    lessons = [path.read_text("utf-8") for path in sorted(HERE.glob("lessons/*.arch"))]
    return {
        "lessons": {text.splitlines()[0].removeprefix("# "): text for text in lessons},
        "nets": list(run_path(ROOT / "archdsl/resources.py")["bundled_nets"]()),
    }


def build(work):
    """Returns the site. It works on a copy in `work`, so that it leaves nothing in the checkout."""
    ignored = shutil.ignore_patterns("__pycache__", "node_modules")
    for folder in ("playground", "editors"):
        shutil.copytree(ROOT / folder, work / folder, ignore=ignored)
    page, libraries, site = work / "playground", work / "libraries", work / "site"
    run(page, "npm", "ci", "--loglevel=error", "--no-audit", "--no-fund")
    for name, wanted in LIBRARIES.items():
        install(wanted, libraries / name, page / "node_modules")
    package = libraries / "checker/archdsl"
    shutil.copytree(ROOT / "archdsl", package, ignore=ignored)
    for data in ("specs", "templates"):
        shutil.copytree(ROOT / data, package / "_data" / data)
    (libraries / "menu.json").write_text(json.dumps(menu()), "utf-8")

    site.mkdir()
    for name in RUNTIME:
        shutil.copy(page / "node_modules" / name, site)
    shutil.copy(page / "src/index.html", site)
    run(page, "node", "bundle.js", libraries, site)
    (site / MARK).touch()
    return site


def serve(site, port):
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with (
        ThreadingHTTPServer(("127.0.0.1", port), handler) as server,
        suppress(KeyboardInterrupt),
    ):
        address = f"http://127.0.0.1:{server.server_port}/"
        print(f"Serving {address}; press Ctrl+C to stop", flush=True)
        webbrowser.open(address)
        server.serve_forever()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="a new or empty folder, or an earlier build"
    )
    parser.add_argument(
        "--serve", action="store_true", help="then open it in a browser"
    )
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    site = given.folder.resolve()
    if (
        site.exists()
        and not (site / MARK).exists()
        and (site.is_file() or any(site.iterdir()))
    ):
        parser.error(f"{given.folder} holds other files; give a new folder")
    # A build that fails leaves the earlier one as it was.
    with tempfile.TemporaryDirectory() as work:
        shutil.copytree(build(Path(work)), site, dirs_exist_ok=True)
    print(f"Built {given.folder}")
    if given.serve:
        try:
            serve(site, given.port)
        except OSError as error:
            parser.error(
                f"cannot serve on port {given.port}: {error.strerror}; give another --port"
            )


if __name__ == "__main__":
    main()
