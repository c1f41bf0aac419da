"""The time from an edit of ResNet-152 to its diagnostics, through a real language server."""

import asyncio
import sys
import time
from statistics import median

from common import ms, show
from lsprotocol import types
from pytest_lsp import make_test_lsp_client

from archdsl.resources import SPECS

URI = "untitled:resnet"
EDITS = {
    "a sound edit": lambda text, n: text.replace(
        "[3, 8, 36, 3], classes", f"[3, 8, 36, 3], {n + 2}"
    ),
    "a fault in the sizes": lambda text, n: text.replace(
        "Conv(4 * c, 1) →", f"Conv(4 * c + {n + 1}, 1) →"
    ),
    "a half-typed line": lambda text, n: text + f" → Conv({n}",
}


async def main():
    client = make_test_lsp_client()
    await client.start_io(sys.executable, "-m", "archdsl", "lsp")
    await client.initialize_session(types.InitializeParams(types.ClientCapabilities()))
    # The whole bundled file, with all five ResNets.
    text = (SPECS / "resnet.arch").read_text("utf-8")
    client.text_document_did_open(
        types.DidOpenTextDocumentParams(types.TextDocumentItem(URI, "archdsl", 0, text))
    )
    await client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    rows = [["Edit", "Median, ms", "Worst, ms"]]
    for name, edit in EDITS.items():
        times = []
        for n in range(30):
            change = types.TextDocumentContentChangeWholeDocument(edit(text, n))
            start = time.perf_counter()
            client.text_document_did_change(
                types.DidChangeTextDocumentParams(
                    types.VersionedTextDocumentIdentifier(n + 1, URI), [change]
                )
            )
            await client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
            times.append(time.perf_counter() - start)
        rows.append([name, ms(median(times)), ms(max(times))])
    await client.shutdown_session()
    await client.stop()
    show("From an edit to diagnostics", rows)


if __name__ == "__main__":
    asyncio.run(main())
