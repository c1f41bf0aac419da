"""Decide which kernels `optimize` chooses."""

from archdsl.runtime.tuning.choices import Choices


def force(monkeypatch, *names):
    """Have the first of these chosen that applies, untimed and unchecked."""

    def forced(self, job, ways, *_, **__):
        name = next((name for name in names if name in ways), next(iter(ways)))
        return name, ways[name]()

    monkeypatch.setattr(Choices, "fastest", forced)
