"""WaveNet, PointNet and a GCN in plain PyTorch, to hold the bundled specs against. None has dropout."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


class CausalConv(nn.Conv1d):
    def __init__(self, cin, channels, dilation=1):
        super().__init__(cin, channels, 2, dilation=dilation)

    def forward(self, x):
        return super().forward(F.pad(x, (self.dilation[0], 0)))


class WaveNet(nn.Module):
    """Van den Oord and others, 2016, equation 2 and figure 4."""

    def __init__(self, classes=256, width=128, hidden=256):
        super().__init__()
        self.stem = CausalConv(classes, width)
        self.layers = nn.ModuleList(
            nn.ModuleList(
                [
                    CausalConv(width, width, dilation),
                    CausalConv(width, width, dilation),
                    nn.Conv1d(width, width, 1),
                ]
            )
            for dilation in [2**n for n in range(10)] * 3
        )
        self.head = nn.Sequential(
            nn.ReLU(),
            nn.Conv1d(width, hidden, 1),
            nn.ReLU(),
            nn.Conv1d(hidden, classes, 1),
        )

    def forward(self, samples):
        x = self.stem(F.one_hot(samples, self.stem.in_channels).mT.float())
        skips = 0
        for filter_, gate, mix in self.layers:
            y = mix(filter_(x).tanh() * gate(x).sigmoid())
            x, skips = x + y, skips + y
        return self.head(skips)


class MLP(nn.ModuleList):
    """Acts on each point of a cloud, or on a vector."""

    def __init__(self, *widths):
        super().__init__(
            nn.Sequential(nn.Linear(cin, out), nn.BatchNorm1d(out), nn.ReLU())
            for cin, out in pairwise(widths)
        )

    def forward(self, x):
        rows = x.flatten(0, -2)
        for layer in self:
            rows = layer(rows)
        return rows.unflatten(0, x.shape[:-1])


class TNet(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.points = MLP(size, 64, 128, 1024)
        self.cloud = MLP(1024, 512, 256)
        self.entries = nn.Linear(256, size * size)

    def forward(self, x):
        size = x.size(2)
        entries = self.entries(self.cloud(self.points(x).amax(1)))
        return entries.view(-1, size, size) + torch.eye(size)


class PointNet(nn.Module):
    """Qi and others, 2017, figure 2."""

    def __init__(self, classes=40, width=64, features=1024):
        super().__init__()
        self.input_transform = TNet(3)
        self.before = MLP(3, width, width)
        self.feature_transform = TNet(width)
        self.after = MLP(width, 64, 128, features)
        self.cloud = MLP(features, 512, 256)
        self.head = nn.Linear(256, classes)

    def forward(self, points):
        x = self.before(points.bmm(self.input_transform(points)))
        transform = self.feature_transform(x)
        summary = self.after(x.bmm(transform)).amax(1)
        return {"logits": self.head(self.cloud(summary)), "transform": transform}


class GCN(nn.Module):
    """Kipf and Welling, 2017, equation 9 before its softmax."""

    def __init__(self, features=1433, hidden=16, classes=7):
        super().__init__()
        self.first = nn.Linear(features, hidden, bias=False)
        self.second = nn.Linear(hidden, classes, bias=False)

    def forward(self, nodes, edges):
        looped = edges + torch.eye(edges.size(1))
        root = torch.diag_embed(looped.sum(2) ** -0.5)
        adjacency = root @ looped @ root
        return self.second(adjacency @ self.first(adjacency @ nodes).relu())
