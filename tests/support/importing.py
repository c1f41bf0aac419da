"""Small models to import, and the part of a spec that says what they are."""

from torch import nn


class Custom(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.run = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def chain_of(text):
    return " ".join(text.partition("net Custom =")[2].partition("expect")[0].split())


def conv(cin=4, out=4):
    return nn.Conv2d(cin, out, 3, padding=1)
