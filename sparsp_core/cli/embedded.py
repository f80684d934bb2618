"""The workflow that ComfyUI saves inside a PNG or an MP4. It is read by hand, so that `run` needs no image library."""

import mmap
from collections.abc import Iterator

Data = bytes | mmap.mmap


def _png_texts(data: Data) -> Iterator[tuple[bytes, bytes]]:
    at = 8
    while at + 8 <= len(data):
        size, kind = int.from_bytes(data[at : at + 4], "big"), data[at + 4 : at + 8]
        if kind in (b"tEXt", b"comf"):  # the second is where Save Animated PNG puts it
            key, _, text = data[at + 8 : at + 8 + size].partition(b"\0")
            yield key, text.decode("latin-1").encode()
        at += size + 12


def _boxes(data: Data, span: range, *path: bytes) -> Iterator[tuple[bytes, range]]:
    """The kind and the content of each box that is inside those on the `path`."""
    at = span.start
    while at + 8 <= span.stop:
        size, kind, header = int.from_bytes(data[at : at + 4], "big"), data[at + 4 : at + 8], 8
        if size == 1:
            size, header = int.from_bytes(data[at + 8 : at + 16], "big"), 16
        if size < header:
            return
        content = range(at + header + {b"meta": 4, b"keys": 8, b"data": 8}.get(kind, 0), min(at + size, span.stop))
        if not path:
            yield kind, content
        elif kind == path[0]:
            yield from _boxes(data, content, *path[1:])
        at += size


def _mp4_texts(data: Data) -> Iterator[tuple[bytes, bytes]]:
    whole, meta = range(len(data)), (b"moov", b"udta", b"meta")
    keys = (data[span.start : span.stop] for _, span in _boxes(data, whole, *meta, b"keys"))
    names = {number.to_bytes(4, "big"): key for number, key in enumerate(keys, 1)} | {b"\xa9cmt": b"comment"}
    for kind, item in _boxes(data, whole, *meta, b"ilst"):
        for _, span in _boxes(data, item):
            yield names.get(kind, kind), data[span.start : span.stop]


def may_hold_one(start: bytes) -> bool:
    return start.startswith(b"\x89PNG") or start[4:8] == b"ftyp"


def texts(data: Data) -> dict[bytes, bytes]:
    """A file's text entries by their names."""
    return dict(_png_texts(data) if data[:4] == b"\x89PNG" else _mp4_texts(data))
