"""Translate the dash notation of papers, as in `784-100-10` or `1x29x29-20C4-MP2-150N-10N`."""

import re
from collections.abc import Iterator, Sequence

from archdsl.diagnostics import Diagnostic, Fix, Source, Span

_KERNEL = r"(?P<k>\d+)(?:x(?P=k))?"
_STRIDE = r"(?:s(?P<s>\d+))?"
_FORMS = {
    "shape": r"\d+(?:x\d+)+",
    "conv": rf"(?P<out>\d+)C{_KERNEL}{_STRIDE}(?:p(?P<p>\d+))?",
    "pool": rf"(?P<kind>MP|AP|P|S){_KERNEL}{_STRIDE}",
    "dense": r"(?:FC?)?(?P<out>\d+)(?:N|FC?|SM|o)?",
    "layer": r"BN|DO|GAP|ReLU|Softmax|SVM",
}
_DASH = r"[ \t]*[-–—−][ \t]*(?!>)"
_WORD = r"\(?(?:\d{1,3}[x×](?=\d+C))?[0-9A-Za-z×]{1,24}\)?"
_CHAIN = re.compile(rf"(?<![\w.])(?:{_WORD}{_DASH}){{1,200}}{_WORD}(?![\w.(])")
_ASSUMED = {
    "relu": "a ReLU follows each layer but the last",
    "window": "convolutions have a stride of 1 and no padding",
    "pool": "a pool takes the maximum",
    "input": "the first number is the input's size",
    "grey": "the image has one channel",
    "last": "the input is written with its channels last",
}


def explain(source: Source, errors: Sequence[Diagnostic]) -> Diagnostic | None:
    """The one error to give in place of `errors`, if one of them is in such a chain."""
    for error in errors:
        if error.span.source != source:
            continue
        number = error.span.line
        start, line = source.line_start(number), source.line(number).partition("#")[0]
        for match in _CHAIN.finditer(line[:2000]):
            before, after = line[: match.start()].strip(), line[match.end() :].strip()
            is_first = not before or bool(
                re.fullmatch(r"net [^=]*(\(.*\))? *=", before)
            )
            stands_alone = (is_first or before.endswith(("→", "->"))) and after[:1] in (
                "",
                "→",
                "-",
            )
            span = Span(source, start + match.start(), start + match.end())
            if stands_alone and (found := _translated(span, is_first)):
                return found
    return None


def _parts(text: str) -> Iterator[tuple[str, dict[str, str]] | None]:
    for word in re.split(_DASH, text.replace("×", "x")):
        word, times = word.strip("()"), "1"
        if repeated := re.fullmatch(r"(\d+)x(\d+C.*)", word):
            times, word = repeated.groups()
        matches = (
            (kind, re.fullmatch(form, word, re.IGNORECASE))
            for kind, form in _FORMS.items()
        )
        yield next(
            (
                (kind, {"word": word, "times": times, **x.groupdict("")})
                for kind, x in matches
                if x
            ),
            None,
        )


def _translated(span: Span, is_first: bool) -> Diagnostic | None:
    found = list(_parts(span.text))
    parts = [each for each in found if each]
    if len(parts) < len(found) or all(kind == "layer" for kind, _ in parts):
        return None
    last = max(
        (at for at, (kind, _) in enumerate(parts) if kind in ("conv", "dense")),
        default=-1,
    )
    items, assumed = [], []
    for at, (kind, part) in enumerate(parts):
        is_input = is_first and at == 0
        if kind == "shape":
            item, note = _shape(part["word"])
        elif kind == "dense" and is_input and part["word"].isdigit():
            item, note = f"[{part['out']}]", "input"
        else:
            item, note = _layer(kind, part, is_last=at == last)
            assumed += ["relu"] * (kind in ("conv", "dense") and at != last)
        items.append(item)
        assumed.append(note)
    lacks_input = is_first and not re.match(r"[\[\d]", items[0])
    text = " → ".join(filter(None, items))
    notes = [f"this assumes that {x}" for key, x in _ASSUMED.items() if key in assumed]
    notes += ["put the input's shape first, as in 1×28×28 → …"] * lacks_input
    diagnostic = Diagnostic(
        "shorthand",
        "layers are joined by arrows here, not by dashes",
        span,
        help=f"write {text}",
    )
    diagnostic.notes, diagnostic.fixes = notes, [Fix.replacing(span, text)]
    return diagnostic


def _shape(word: str) -> tuple[str, str]:
    sizes = word.lower().split("x")
    if len(sizes) == 2:
        return "×".join(["1", *sizes]), "grey"
    if sizes[-1] in ("1", "3") and sizes[0] not in ("1", "3"):
        return "×".join([sizes[-1], *sizes[:-1]]), "last"
    return "×".join(sizes), ""


def _layer(kind: str, part: dict[str, str], is_last: bool) -> tuple[str, str]:
    """One part of the notation as a layer, and the key of what that layer assumes."""
    word = part["word"].upper()
    if kind == "layer":
        # A loss follows the net, and is no layer of it.
        return "" if word == "SVM" else part["word"], ""
    if kind == "dense":
        return f"{'Linear' if is_last else 'FC'}({part['out']})", ""
    options = "".join(f", {name}={part[name]}" for name in "sp" if part.get(name))
    if kind == "pool":
        name = "AP" if word.startswith("AP") else "MP"
        return f"{name}({part['k']}{options})", "" if word[1] == "P" else "pool"
    repeat = f"^{part['times']}" * (part["times"] != "1")
    return (
        f"{'Conv' if is_last else 'CNN'}({part['out']}, {part['k']}{options}){repeat}",
        "" if options else "window",
    )
