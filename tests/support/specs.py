"""Short ways to ask about a spec."""

import archdsl


def report(text, **overrides):
    """The report of a spec that must be free of errors."""
    result = archdsl.check(text=text, **overrides)
    assert result.ok, "\n\n".join(map(str, result.diagnostics))
    return result


def error(text, **overrides):
    """The one error of a spec."""
    (found,) = archdsl.check(text=text, **overrides).errors
    return found


def said(diagnostic):
    return " ".join([diagnostic.message, *diagnostic.notes, diagnostic.help or ""])


def kinds(text, **overrides):
    return " ".join(node.kind for node in report(text, **overrides).layers)


def weighted(text, **overrides):
    """The names of the layers that have weights."""
    return " ".join(
        node.name for node in report(text, **overrides).layers if node.weights
    )
