"""Read spec files and link their imports."""

from functools import cached_property
from pathlib import Path

from archdsl import limits
from archdsl.diagnostics import Fault, Source, Span, UsageError
from archdsl.diagnostics.words import listed, near_spellings
from archdsl.evaluate.names import NameUsage, duplicate, scan_names
from archdsl.layers import registry
from archdsl.memo import Memos
from archdsl.records import record
from archdsl.resources import SPECS
from archdsl.syntax import parse, tree

SUFFIX = ".arch"


@record
class Defined:
    """A definition, with the file whose names it sees."""

    node: tree.Definition
    namespace: "Namespace"

    @property
    def name(self) -> str:
        return self.node.name.text

    @property
    def further_inputs(self) -> list[str]:
        """A net's inputs after the first. Where it is used as a block, they are arguments."""
        return self.namespace.names.inputs[self.node][1:]

    @cached_property
    def parameters(self) -> dict[str, tree.Parameter]:
        return {
            parameter.name.text: parameter for parameter in self.node.parameters or ()
        }


@record
class Namespace:
    """A parsed file with its own definitions and those that it imports."""

    file: tree.File
    members: dict[str, Defined]
    imported: list["Namespace"]

    @cached_property
    def names(self) -> NameUsage:
        """Where the file defines and uses each name.

        Raises `Fault` if the file is nested too deeply to evaluate.
        """
        return scan_names(self.file)

    @property
    def nets(self) -> list[Defined]:
        own = (member for member in self.members.values() if member.namespace is self)
        return [member for member in own if member.node.keyword == "net"]

    def named(self, name: str) -> Defined | None:
        """What a name in this file refers to. Its own bare chain has a name only for importers."""
        member = self.members.get(name)
        return (
            None if member and member.node.bare and member.namespace is self else member
        )

    def with_imports(self) -> list["Namespace"]:
        """This file and all that it imports, directly or not, each once."""
        found = [self]
        for namespace in found:
            found.extend(other for other in namespace.imported if other not in found)
        return found


def read(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return decode(data, str(path), path)


def decode(data: bytes, name: str, path: Path | None = None) -> Source:
    if len(data) > limits.FILE_BYTES:
        # The parser refuses it by its length, so its content does not matter.
        return Source(name, data.decode("latin-1"), path)
    try:
        return Source(name, data.decode("utf-8"), path)
    except UnicodeDecodeError:
        raise UsageError(
            f"cannot read {name}: it is not UTF-8 text; save it as UTF-8"
        ) from None


def link(source: Source, memos: Memos) -> Namespace:
    """Parse a spec and all that it imports. Raises `Fault` at the first that cannot be."""
    memos.follow_registry(registry.revision())
    return _Linker(memos).link(source)


def _parsed(source: Source, memos: Memos) -> tree.File:
    if (file := memos.trees.get(source)) is None:
        memos.make_room_for(source.text)
        file = memos.trees.remember(source, parse(source))
    return file


class _Linker:
    def __init__(self, memos: Memos) -> None:
        self._memos = memos
        self._linked: dict[Path, Namespace] = {}
        self._open: list[Path | None] = []

    def link(self, source: Source) -> Namespace:
        file = _parsed(source, self._memos)
        self._open.append(
            source.path and source.path.resolve() if file.imports else None
        )
        imported = tuple(
            self._import(statement.module, source) for statement in file.imports
        )
        self._open.pop()
        # It is the same object for as long as no text has changed, so that it can key other memos.
        kept, key = self._memos.namespaces, (file, imported)
        return kept.get(key) or kept.remember(key, _namespace(file, imported))

    def _import(self, module: tree.Word, importer: Source) -> Namespace:
        try:
            path = _locate(module, importer)
        except OSError as error:
            raise Fault(
                "import", f"cannot look for this file: {error.strerror}", module.span
            ) from None
        real = path.resolve()
        if real in self._open:
            cycle = [
                open_file.name
                for open_file in self._open[self._open.index(real) :]
                if open_file
            ]
            message = (
                f"these files import each other: {' → '.join([*cycle, real.name])}"
            )
            raise Fault(
                "import",
                message,
                module.span,
                help="move what they share to a third file",
            )
        if len(self._linked) + len(self._open) > limits.FILES:
            raise limits.exceeded(
                "too many files are imported", limits.FILES, module.span
            )
        if real not in self._linked:
            try:
                self._linked[real] = self.link(read(path))
            except UsageError as error:
                raise Fault("import", str(error), module.span) from None
        return self._linked[real]


def _namespace(file: tree.File, imported: tuple[Namespace, ...]) -> Namespace:
    namespace = Namespace(file, {}, list(imported))
    named = [
        (name, _member(other, name))
        for statement, other in zip(file.imports, imported)
        for name in statement.names
    ]
    declared: dict[str, Span] = {}
    for name, member in [
        *named,
        *((node.name, Defined(node, namespace)) for node in file.definitions),
    ]:
        if name.text in declared:
            raise duplicate(name, declared[name.text])
        declared[name.text], namespace.members[name.text] = name.span, member
    return namespace


def _locate(module: tree.Word, importer: Source) -> Path:
    name = module.text.removesuffix(SUFFIX) + SUFFIX
    folder = importer.path.parent if importer.path else Path()
    for path in (folder / name, SPECS / name):
        # A user's resnet.arch that imports "resnet" means the bundled one.
        if path.is_file() and not (
            importer.path and path.resolve() == importer.path.resolve()
        ):
            return path
    near = near_spellings(
        module.text,
        (path.stem for place in (folder, SPECS) for path in place.glob(f"*{SUFFIX}")),
    )
    message = (
        f"there is no {name} to import, beside this file or among the bundled specs"
    )
    raise Fault(
        "import",
        message,
        module.span,
        help=f'did you mean "{near[0]}"?' if near else None,
    )


def _member(namespace: Namespace, name: tree.Word) -> Defined:
    if name.text not in namespace.members:
        offered = (
            near_spellings(name.text, namespace.members) or list(namespace.members)[:12]
        )
        message = (
            f"{Path(namespace.file.source.name).name} does not define `{name.text}`"
        )
        raise Fault(
            "import",
            message,
            name.span,
            help=f"it has {listed(offered)}" if offered else None,
        )
    return namespace.members[name.text]
