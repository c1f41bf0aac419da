"""The Language Server Protocol, on pygls."""

from bisect import bisect_left
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from archdsl.diagnostics import Diagnostic, Fault, Source, Span
from archdsl.editor.answers import Answers, Marker
from archdsl.memo import Memos
from archdsl.syntax.formatter import formatted

# Whole texts, because pygls would split lines at characters that the protocol does not.
server = LanguageServer(
    "archdsl",
    version("archdsl"),
    text_document_sync_kind=types.TextDocumentSyncKind.Full,
)

_KINDS = {
    "argument": types.CompletionItemKind.Property,
    "block": types.CompletionItemKind.Class,
    "layer": types.CompletionItemKind.Function,
    "function": types.CompletionItemKind.Function,
    "variable": types.CompletionItemKind.Variable,
    "keyword": types.CompletionItemKind.Keyword,
}
_answers = lru_cache(maxsize=8)(partial(Answers, memos=Memos()))


def _source(uri: str) -> Source:
    path = to_fs_path(uri) if uri.startswith("file:") else None
    return Source(
        uri,
        server.workspace.get_text_document(uri).source,
        Path(path) if path else None,
    )


def _units(text: str) -> int:
    """The length of a text in the client's units, which are usually UTF-16's."""
    return int(server.workspace.position_codec.client_num_units(text))


def _position(source: Source, offset: int) -> types.Position:
    line, column = source.position(offset)
    return types.Position(line - 1, _units(source.line(line)[: column - 1]))


def _range(span: Span) -> types.Range:
    return types.Range(
        _position(span.source, span.start), _position(span.source, span.end)
    )


def _offset(source: Source, position: types.Position) -> int:
    number = min(position.line + 1, source.position(len(source.text))[0])
    line = source.line(number)
    return source.line_start(number) + bisect_left(
        range(len(line)), position.character, key=lambda end: _units(line[:end])
    )


def _location(span: Span, home: Source) -> types.Location:
    source = span.source
    uri = (
        source.path.resolve().as_uri() if source.path and source != home else home.name
    )
    return types.Location(uri, _range(span))


def _published(diagnostic: Diagnostic, home: Source) -> types.Diagnostic:
    span, message, related = Marker.of(diagnostic, home)
    return types.Diagnostic(
        _range(span),
        message,
        severity=types.DiagnosticSeverity.Error
        if diagnostic.severity == "error"
        else types.DiagnosticSeverity.Warning,
        code=diagnostic.code,
        source="archdsl",
        related_information=[
            types.DiagnosticRelatedInformation(
                _location(place, home), label or "also here"
            )
            for place, label in related
        ],
    )


def _publish(uri: str) -> None:
    source = _source(uri)
    diagnostics = [
        _published(each, source) for each in _answers(source).checked.diagnostics
    ]
    server.text_document_publish_diagnostics(
        types.PublishDiagnosticsParams(uri, diagnostics)
    )


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
def opened(params: types.DidOpenTextDocumentParams) -> None:
    _answers.cache_clear()
    _publish(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def changed(params: types.DidChangeTextDocumentParams) -> None:
    _publish(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
def saved(params: types.DidSaveTextDocumentParams) -> None:
    """Imports are read from disk, so a save can change any open file's answers."""
    _answers.cache_clear()
    for document in list(server.workspace.text_documents.values()):
        _publish(document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def closed(params: types.DidCloseTextDocumentParams) -> None:
    server.text_document_publish_diagnostics(
        types.PublishDiagnosticsParams(params.text_document.uri, [])
    )


@server.feature(
    types.TEXT_DOCUMENT_CODE_ACTION,
    types.CodeActionOptions(code_action_kinds=[types.CodeActionKind.QuickFix]),
)
def code_actions(params: types.CodeActionParams) -> list[types.CodeAction]:
    source = _source(params.text_document.uri)
    start, end = (
        _offset(source, position) for position in (params.range.start, params.range.end)
    )

    def is_here(diagnostic: Diagnostic) -> bool:
        return (
            diagnostic.span.source == source
            and diagnostic.span.start <= end
            and start <= diagnostic.span.end
        )

    if not any(map(is_here, _answers(source).checked.errors)):
        return []
    return [
        types.CodeAction(
            fix.description[0].upper() + fix.description[1:],
            kind=types.CodeActionKind.QuickFix,
            diagnostics=[_published(diagnostic, source)],
            is_preferred=fix.certain,
            edit=types.WorkspaceEdit(
                changes={
                    source.name: [
                        types.TextEdit(_range(span), text) for span, text in fix.edits
                    ]
                }
            ),
        )
        for diagnostic in filter(is_here, _answers(source).reviewed.errors)
        for fix in diagnostic.fixes
    ]


@server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
def inlay_hints(params: types.InlayHintParams) -> list[types.InlayHint]:
    source = _source(params.text_document.uri)
    start, end = (
        _offset(source, position) for position in (params.range.start, params.range.end)
    )
    hints = sorted(hint for hint in _answers(source).hints() if start <= hint[0] <= end)
    return [
        types.InlayHint(
            _position(source, offset), text, padding_left=True, padding_right=True
        )
        for offset, text in hints
    ]


@server.feature(types.TEXT_DOCUMENT_HOVER)
def hover(params: types.HoverParams) -> types.Hover | None:
    source = _source(params.text_document.uri)
    text = _answers(source).hover(_offset(source, params.position))
    return (
        types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text))
        if text
        else None
    )


@server.feature(
    types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=["("])
)
def completion(params: types.CompletionParams) -> list[types.CompletionItem]:
    source = _source(params.text_document.uri)
    found = _answers(source).completions(_offset(source, params.position))
    return [
        types.CompletionItem(
            text, kind=_KINDS[kind], detail=detail, sort_text=f"{order:04}"
        )
        for order, (text, kind, detail) in enumerate(found)
    ]


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
def definition(params: types.DefinitionParams) -> types.Location | None:
    source = _source(params.text_document.uri)
    span = _answers(source).definition(_offset(source, params.position))
    return _location(span, source) if span else None


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def formatting(params: types.DocumentFormattingParams) -> list[types.TextEdit]:
    source = _source(params.text_document.uri)
    try:
        text = formatted(source)
    except Fault:
        return []
    return (
        []
        if text == source.text
        else [types.TextEdit(_range(Span(source, 0, len(source.text))), text)]
    )
