"""Write the forms of PNG and TIFF that Pillow cannot."""

import struct
import zlib
from pathlib import Path

import numpy as np


def png(path, values):
    """Of 16 bits: grey or colour, with or without alpha."""
    height, width, channels = np.atleast_3d(values).shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    rows = values.astype(">u2").reshape(height, -1).view(np.uint8)
    # Each row is stored as its difference from the pixel to the left.
    left = np.pad(rows, [(0, 0), (2 * channels, 0)])[:, : rows.shape[1]]
    chunks = [
        b"IHDR" + struct.pack(">2I5B", width, height, 16, kind, 0, 0, 0),
        b"IDAT" + zlib.compress(np.insert(rows - left, 0, 1, axis=1).tobytes()),
        b"IEND",
    ]
    Path(path).write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + b"".join(
            struct.pack(">I", len(each) - 4)
            + each
            + struct.pack(">I", zlib.crc32(each))
            for each in chunks
        )
    )


def tiff(path, values, dtype="<u2", deflate=False, tags=()):
    values = np.atleast_3d(values).astype(dtype)
    height, width, channels = values.shape
    order = dtype[0]
    content = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    content += b"\0" * (len(content) % 2)
    fields = {
        256: width,
        257: height,
        258: 8 * values.itemsize,
        259: 8 if deflate else 1,
        262: 2 if channels > 1 else 1,
        273: 8,
        277: channels,
        278: height,
        279: len(content),
        339: "uif".index(values.dtype.kind) + 1,
    } | dict(tags)
    Path(path).write_bytes(
        (b"II" if order == "<" else b"MM")
        + struct.pack(f"{order}HI", 42, 8 + len(content))
        + content
        + struct.pack(f"{order}H", len(fields))
        + b"".join(
            struct.pack(f"{order}2HI2H", tag, 3, 1, value, 0)
            for tag, value in sorted(fields.items())
        )
        + bytes(4)
    )


def ppm(path, values):
    height, width, channels = np.atleast_3d(values).shape
    header = f"P{5 if channels == 1 else 6} {width} {height} 65535\n"
    Path(path).write_bytes(header.encode() + values.astype(">u2").tobytes())
