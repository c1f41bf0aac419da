"""The networks of two diffusion papers in plain PyTorch, to hold the bundled specs against."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def attention(q, k, v):
    return (q @ k.mT / math.sqrt(q.size(-1))).softmax(-1) @ v


def group_norm(channels):
    return nn.GroupNorm(32, channels, eps=1e-6)


class Residual(nn.Module):
    def __init__(self, cin, channels, time_features):
        super().__init__()
        self.norm1 = group_norm(cin)
        self.conv1 = nn.Conv2d(cin, channels, 3, padding=1)
        self.time = nn.Linear(time_features, channels)
        self.norm2 = group_norm(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)
        self.skip = nn.Conv2d(cin, channels, 1) if cin != channels else nn.Identity()

    def forward(self, x, time):
        y = self.conv1(F.silu(self.norm1(x))) + self.time(F.silu(time))[..., None, None]
        return self.conv2(F.silu(self.norm2(y))) + self.skip(x)


class PixelAttention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = group_norm(channels)
        self.q, self.k, self.v, self.out = (
            nn.Linear(channels, channels) for _ in range(4)
        )

    def forward(self, x):
        pixels = self.norm(x).flatten(2).mT
        y = self.out(attention(self.q(pixels), self.k(pixels), self.v(pixels)))
        return x + y.mT.reshape(x.shape)


class UNetBlock(nn.Module):
    def __init__(self, cin, channels, time_features, attends):
        super().__init__()
        self.residual = Residual(cin, channels, time_features)
        self.attention = PixelAttention(channels) if attends else nn.Identity()

    def forward(self, x, time):
        return self.attention(self.residual(x, time))


class DDPM(nn.Module):
    """Ho, Jain and Abbeel, 2020, without dropout. It attends where images of `side` pixels are 16×16."""

    def __init__(self, side, width, factors):
        super().__init__()
        self.width, time = width, 4 * width
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.time = nn.Sequential(
            nn.Linear(width, time), nn.SiLU(), nn.Linear(time, time)
        )
        self.down, self.middle, self.up = (nn.ModuleList() for _ in range(3))
        levels = [(width * f, side >> at == 16) for at, f in enumerate(factors)]
        kept = [width]
        for at, (channels, attends) in enumerate(levels):
            if at:
                self.down.append(nn.Conv2d(kept[-1], kept[-1], 3, stride=2))
                kept.append(kept[-1])
            for _ in range(2):
                self.down.append(UNetBlock(kept[-1], channels, time, attends))
                kept.append(channels)
        cin = kept[-1]
        self.middle += [UNetBlock(cin, cin, time, each) for each in (True, False)]
        for channels, attends in reversed(levels):
            for _ in range(3):
                self.up.append(UNetBlock(cin + kept.pop(), channels, time, attends))
                cin = channels
            if kept:
                self.up.append(nn.Conv2d(cin, cin, 3, padding=1))
        self.norm = group_norm(cin)
        self.head = nn.Conv2d(cin, 3, 3, padding=1)

    def forward(self, image, step):
        kept = [self.stem(image)]
        angles = step * torch.logspace(0, -4, self.width // 2)
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        for layer in self.down:
            if isinstance(layer, UNetBlock):
                kept.append(layer(kept[-1], time))
            else:
                # The authors used TensorFlow, which pads an even size at its end.
                kept.append(layer(F.pad(kept[-1], (0, 1, 0, 1))))
        x = kept[-1]
        for layer in self.middle:
            x = layer(x, time)
        for layer in self.up:
            if isinstance(layer, UNetBlock):
                x = layer(torch.cat([x, kept.pop()], 1), time)
            else:
                x = layer(x.repeat_interleave(2, 2).repeat_interleave(2, 3))
        return self.head(F.silu(self.norm(x)))


def holding(**modules):
    return nn.ModuleDict(modules)


def regression(width, count):
    return nn.Sequential(nn.SiLU(), nn.Linear(width, count * width))


def adaptive_norm(x, shift, scale):
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


def waves(values, count):
    """The sines and the cosines of a column of values at `count` rates."""
    angles = values / 10_000 ** (torch.arange(count) / count)
    return angles.sin(), angles.cos()


class DiTBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.adaLN_modulation = regression(width, 6)
        self.attn = holding(
            qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width)
        )
        self.mlp = holding(
            fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width)
        )

    def forward(self, x, condition):
        first, second = self.adaLN_modulation(condition).chunk(2, -1)
        shift, scale, gate = first.chunk(3, -1)
        qkv = self.attn.qkv(adaptive_norm(x, shift, scale)).chunk(3, -1)
        heads = map(attention, *(each.chunk(self.heads, -1) for each in qkv))
        x = x + gate * self.attn.proj(torch.cat(list(heads), -1))
        shift, scale, gate = second.chunk(3, -1)
        hidden = self.mlp.fc1(adaptive_norm(x, shift, scale))
        return x + gate * self.mlp.fc2(F.gelu(hidden, approximate="tanh"))


class DiT(nn.Module):
    """Peebles and Xie, 2023, with the names of the tensors in their checkpoints."""

    def __init__(self, patch, width, depth, heads, classes=1000):
        super().__init__()
        self.patch = patch
        self.x_embedder = holding(proj=nn.Conv2d(4, width, patch, stride=patch))
        self.t_embedder = holding(
            mlp=nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        )
        self.y_embedder = holding(embedding_table=nn.Embedding(classes + 1, width))
        self.blocks = nn.ModuleList(DiTBlock(width, heads) for _ in range(depth))
        self.final_layer = holding(
            adaLN_modulation=regression(width, 2),
            linear=nn.Linear(width, patch * patch * 8),
        )

    def forward(self, latent, step, label):
        patches = self.x_embedder.proj(latent)
        width, rows, cols = patches.shape[1:]
        row, col = torch.cartesian_prod(torch.arange(rows), torch.arange(cols)).T
        places = [*waves(col[:, None], width // 4), *waves(row[:, None], width // 4)]
        x = patches.flatten(2).mT + torch.cat(places, 1)
        sines, cosines = waves(step, 128)
        time = self.t_embedder.mlp(torch.cat([cosines, sines], 1))
        condition = time[:, None] + self.y_embedder.embedding_table(label)
        for block in self.blocks:
            x = block(x, condition)
        shift, scale = self.final_layer.adaLN_modulation(condition).chunk(2, -1)
        x = self.final_layer.linear(adaptive_norm(x, shift, scale))
        # Each token holds its pixels channel-last, and `fold` takes them channel-first.
        x = x.unflatten(2, (-1, 8)).mT.flatten(2).mT
        return F.fold(x, latent.shape[2:], self.patch, stride=self.patch)
