"""Pack Python's files with their bytecode and the parser's tables, so that a visit need not make them.

`bundle.js` runs this in the same Python that the browser gets.
"""

import compileall
import shutil
import sys
import warnings
import zipfile
from pathlib import Path
from py_compile import PycInvalidationMode

# The browser unpacks to here, where `src/environment.js` has Python look.
HOME = Path("/playground")
UNUSED = shutil.ignore_patterns("tests", "bin", "*.pyi", "*linux-gnu.so")


def compile_all(folder, keep_source):
    mode = PycInvalidationMode.UNCHECKED_HASH
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        compileall.compile_dir(
            folder, quiet=2, legacy=not keep_source, invalidation_mode=mode
        )
    for path in [] if keep_source else folder.rglob("*.py"):
        path.unlink()


def pack(folder, name):
    with zipfile.ZipFile(f"/site/{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))


standard = Path("/standard")
shutil.unpack_archive(
    next(path for path in sys.path if path.endswith(".zip")), standard
)
compile_all(standard, keep_source=False)
pack(standard, "python_stdlib")

for name in ("formulas", "checker"):
    shutil.rmtree(HOME, ignore_errors=True)
    shutil.copytree(f"/libraries/{name}", HOME, ignore=UNUSED)
    for package in filter(Path.is_dir, HOME.iterdir()):
        # archdsl copies its helpers' source into the programs that it writes.
        compile_all(package, keep_source=package.name == "archdsl")
    if name == "checker":
        sys.path_importer_cache.clear()
        for folder in (HOME, HOME.parent):
            folder.chmod(0o755)
        import archdsl

        assert archdsl.check("alexnet").ok
    pack(HOME, name)
