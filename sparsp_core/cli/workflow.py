"""Reading a workflow in API format, also from inside a PNG or an MP4."""

import json
import mmap
from collections.abc import Iterator
from pathlib import Path

from sparsp_core.errors import InputError
from sparsp_core.prompt import Graph, without_cache_keys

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
    """Yields the kind and the content of each MP4 box that is inside those on the `path`."""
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


def _embedded_texts(data: Data) -> dict[bytes, bytes]:
    """A file's text entries by their names."""
    return dict(_png_texts(data) if data[:4] == b"\x89PNG" else _mp4_texts(data))


def _text(path: Path) -> bytes:
    """Returns the file's bytes, or the workflow embedded in a PNG or an MP4."""
    with path.open("rb") as file:
        if not may_hold_one(start := file.read(8)):
            return start + file.read()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:  # a video may be large
            texts = _embedded_texts(data)
    # Video Helper Suite puts it in the comment.
    if text := texts.get(b"prompt") or texts.get(b"comment") or texts.get(b"workflow"):
        return text
    raise InputError(
        f"{path} carries no workflow. ComfyUI leaves it out under --disable-metadata, and editors drop it."
    )


def read(path: Path) -> Graph:
    text = _text(path)
    try:
        graph = json.loads(text)  # from bytes, json takes UTF-8 and UTF-16, with a byte-order mark too
        if isinstance(graph, dict) and isinstance(graph.get("prompt"), str):
            graph = json.loads(graph["prompt"])
    except UnicodeDecodeError:
        raise InputError(f"{path} is not a workflow. Give a JSON file, or an MP4 or PNG that ComfyUI saved.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if isinstance(graph, dict) and isinstance(graph.get("nodes"), list):
        raise InputError(
            f"{path} is in the editor's format. Open it in ComfyUI and choose File > Export (API), "
            "or use its copy under workflows/api."
        )
    if isinstance(graph, dict) and isinstance(graph.get("prompt"), dict) and "class_type" not in graph["prompt"]:
        graph = graph["prompt"]
    nodes = graph.values() if isinstance(graph, dict) else ()
    if not nodes or not all(
        isinstance(n, dict) and "class_type" in n and isinstance(n.get("inputs"), dict) for n in nodes
    ):
        raise InputError(f"{path} is not a workflow in API format: each entry needs class_type and inputs.")
    return without_cache_keys(graph)
