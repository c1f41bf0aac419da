"""Files from the Hugging Face hub. A model's name is `owner/model`, or `owner/model@revision`."""

import re
from contextlib import suppress
from pathlib import Path

from archdsl.diagnostics import UsageError
from archdsl.resources import HUB_PREFIX

_PLAIN_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.-]*))?")


def download(name: str, file: str) -> Path | None:
    """The local path of a published model's file; None if the file is not to be had."""
    from huggingface_hub import errors, hf_hub_download

    repo, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repo, file, revision=revision or None))
    except errors.EntryNotFoundError:
        return None
    # A broken transfer raises the errors of whichever HTTP library the hub's client uses.
    except Exception as error:
        raise UsageError(
            f"cannot get {file} from {HUB_PREFIX}{name}: {error}"
        ) from error


def cached(name: str, file: str) -> Path | None:
    """Looks in the cache's documented layout, since importing the client takes longer than a check."""
    from huggingface_hub.constants import HF_HUB_CACHE

    if not (parts := _PLAIN_NAME.fullmatch(name)):
        return None
    folder = Path(HF_HUB_CACHE, "--".join(["models", *parts[1].split("/")]))
    revision = parts[2] or "main"
    with suppress(OSError):
        revision = (folder / "refs" / revision).read_text().strip()
    path = folder / "snapshots" / revision / file
    return path if path.is_file() else None
