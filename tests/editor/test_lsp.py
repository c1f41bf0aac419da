"""The language server over real standard input and output. Positions are in UTF-16."""

import sys

import pytest
import pytest_lsp
from lsprotocol import types

pytestmark = pytest.mark.asyncio
UNSAVED = "untitled:Untitled-1"


@pytest_lsp.fixture(
    config=pytest_lsp.ClientServerConfig(
        server_command=[sys.executable, "-m", "archdsl", "lsp"]
    )
)
async def client(lsp_client: pytest_lsp.LanguageClient):
    await lsp_client.initialize_session(
        types.InitializeParams(pytest_lsp.client_capabilities("visual-studio-code"))
    )
    yield
    await lsp_client.shutdown_session()


def at(text, word):
    before = text[: text.rindex(word)]
    return types.Position(
        before.count("\n"), len(before.rpartition("\n")[2].encode("utf-16-le")) // 2
    )


async def opened(client, text, uri=UNSAVED):
    client.text_document_did_open(
        types.DidOpenTextDocumentParams(types.TextDocumentItem(uri, "archdsl", 1, text))
    )
    await client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    return types.TextDocumentIdentifier(uri)


async def test_diagnostics_follow_edits_and_offer_their_fixes(client):
    text = '# 卷积 😀\r\nnet 网络(s = "😀😀") = [4] → Linear(2) if s != "" → Sofmax'
    document = await opened(client, text)
    (found,) = client.diagnostics[UNSAVED]
    assert (found.code, found.range.start) == ("unknown-name", at(text, "Sofmax"))

    (action,) = await client.text_document_code_action_async(
        types.CodeActionParams(document, found.range, types.CodeActionContext([found]))
    )
    assert list(action.edit.changes[UNSAVED]) == [
        types.TextEdit(found.range, "Softmax")
    ]

    change = types.TextDocumentContentChangeWholeDocument(
        text.replace("Sofmax", "Softmax")
    )
    client.text_document_did_change(
        types.DidChangeTextDocumentParams(
            types.VersionedTextDocumentIdentifier(2, UNSAVED), [change]
        )
    )
    await client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    assert not client.diagnostics[UNSAVED]


async def test_inlay_hints(client):
    text = "net 网 = 1×8×8 → CNN(4, 3) → Linear(2)\n"
    whole = types.Range(types.Position(0, 0), types.Position(9, 0))
    hints = await client.text_document_inlay_hint_async(
        types.InlayHintParams(await opened(client, text), whole)
    )
    assert [hint.label for hint in hints] == ["330 parameters", "4×6×6", "2"]
    assert hints[1].position == at(text, " → Linear")


async def test_hover_and_completion_in_a_half_typed_file(client):
    text = "block Unit(width, act = ReLU) = Linear(width) → act\nnet N = 3×8×8 → Unit(4, ) → Conv(8, 3, "
    document = await opened(client, text)
    assert client.diagnostics[UNSAVED][0].code == "brackets"
    hover = await client.text_document_hover_async(
        types.HoverParams(document, at(text, "onv"))
    )
    assert "Conv(out, k; s=1" in hover.contents.value
    for word, wanted in [
        (" 3, ", {"g=", "BN", "Unit"}),
        (") → Conv", {"width=", "act="}),
    ]:
        found = await client.text_document_completion_async(
            types.CompletionParams(document, at(text, word))
        )
        assert wanted <= {item.label for item in found}


async def test_definitions_across_imports_and_within_a_net(client, tmp_path):
    (tmp_path / "mine.arch").write_text("# 😀\nblock Unit = Tanh", "utf-8")
    text, uri = (
        'from "mine" import Unit\nnet N(c = 2) = [4] → Unit → Linear(c)',
        (tmp_path / "net.arch").as_uri(),
    )
    document = await opened(client, text, uri)
    block, parameter = [
        await client.text_document_definition_async(
            types.DefinitionParams(document, at(text, word))
        )
        for word in ("Unit", "c)")
    ]
    assert (block.uri, block.range.start) == (
        (tmp_path / "mine.arch").as_uri(),
        types.Position(1, 6),
    )
    assert (parameter.uri, parameter.range.start) == (uri, at(text, "c = 2"))


async def test_formatting(client):
    params = types.DocumentFormattingParams(
        await opened(client, "[4]->Tanh #😀"), types.FormattingOptions(2, True)
    )
    (edit,) = await client.text_document_formatting_async(params)
    assert (edit.new_text, edit.range.end) == (
        "[4] → Tanh  #😀\n",
        types.Position(0, 13),
    )
