"""Columns of whole numbers, compressed to little more than their entropy.

A column is cut into planes: every number's lowest byte, then every second byte, and so on. Each
plane is a deflate block with a Huffman code of its own. Such a code spends a bit or more on each
byte, so a plane of small values first has several of them packed into each byte.
"""

import struct
import zlib
from collections.abc import Sequence

import msgspec


def compress(head: object, columns: Sequence[Sequence[int]]) -> bytes:
    """One zlib stream: a line of JSON with `head` and each column's shape, and then the planes.

    A shape is the column's length, and then each plane's base, which is its largest value plus 1.
    """
    shapes, planes = [], []
    for column in columns:
        raw = struct.pack(f"<{len(column)}Q", *column)
        shapes.append(shape := [len(column)])
        for place in range((max(column, default=0).bit_length() + 7) // 8):
            plane = raw[place::8]
            shape.append(base := max(max(plane) + 1, 2))
            planes.append(_packed(plane, base))
    # On noisy numbers, zlib's search for repeated strings costs more bytes than it saves.
    stream = zlib.compressobj(strategy=zlib.Z_RLE)
    parts = [msgspec.json.encode([head, shapes]) + b"\n", *planes]
    return b"".join(stream.compress(p) + stream.flush(zlib.Z_BLOCK) for p in parts) + stream.flush()


def decompress(data: bytes) -> tuple[object, list[list[int]]]:
    line, _, rest = zlib.decompress(data).partition(b"\n")
    head, shapes = msgspec.json.decode(line, type=tuple[object, list[list[int]]])
    columns = []
    for count, *bases in shapes:
        raw = bytearray(8 * count)
        for place, base in enumerate(bases):
            size = -(-count // _per_byte(base))
            raw[place::8], rest = _unpacked(rest[:size], base)[:count], rest[size:]
        columns.append(list(struct.unpack(f"<{count}Q", raw)))
    return head, columns


def _per_byte(base: int) -> int:
    return max(count for count in range(1, 9) if base**count <= 256)


def _packed(plane: bytes, base: int) -> bytes:
    """Neighbours become the digits of one byte. No byte carries, so long integers can add them."""
    step = _per_byte(base)
    total: int = sum(int.from_bytes(plane[n::step], "little") * base**n for n in range(step))
    return total.to_bytes(-(-len(plane) // step), "little")


def _unpacked(packed: bytes, base: int) -> bytes:
    step = _per_byte(base)
    return bytes(byte // base**n % base for byte in packed for n in range(step))
