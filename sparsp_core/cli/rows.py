"""A batch's table of rows, checked and turned into one prompt for each video, and the table of its results."""

import copy
import csv
import hashlib
import io
import json
import mimetypes
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsp_core import files, limits
from sparsp_core.cli import inputs
from sparsp_core.cli.inputs import Info, Target
from sparsp_core.errors import InputError
from sparsp_core.prompt import Graph, is_link

_SEPARATORS = ",;\t"
_NAMED_ERRORS = 10


@dataclass(frozen=True)
class Table:
    """A file's `rows` by their numbers in a spreadsheet. Paths in it start from `folder`."""

    header: list[str]
    rows: dict[int, list[str]]
    separator: str = ","
    folder: Path = Path()

    @property
    def remarks(self) -> dict[int, str]:
        """The columns whose headings have no dot, and so name no input."""
        return {index: name for index, name in enumerate(self.header) if name and "." not in name}


def read(path: Path) -> Table:
    """Reads the file. Its header is the first row that names an input, and any rows above that are titles."""
    limits.at_most(f"The size of {path.name} in bytes", path.stat().st_size, limits.TABLE_BYTES, "Split the batch.")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. In the spreadsheet, save it as CSV UTF-8.") from None
    heading = next((line for line in text.splitlines() if re.search(r"[^\s.]\s*\.\s*[^\W\d]", line)), "")
    # With one column, a comma or a semicolon in a cell need not be quoted.
    separator = max(("\x1f", *_SEPARATORS), key=lambda each: len(next(csv.reader([heading], delimiter=each), ())))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        numbered = [(number, cells) for number, cells in enumerate(reader, 1) if "".join(cells).strip()]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. A quotation mark may be open.") from None
    header = next(csv.reader([heading], delimiter=separator, skipinitialspace=True), [])
    first = next((index for index, (_, cells) in enumerate(numbered) if cells == header), None)
    if first is None or not (rows := {number: cells for number, cells in numbered[first + 1 :] if cells != header}):
        raise InputError(
            f"{path} needs a header such as Prompt.text, which names inputs as --set does, and rows below it."
        )
    return Table([name.strip() for name in header], rows, separator if separator in _SEPARATORS else ",", path.parent)


def seeds_in(text: str) -> list[int]:
    found: list[int] = []
    for word in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*-\s*", "-", text))):
        if not (ends := re.fullmatch(r"([0-9]{1,20})(?:-([0-9]{1,20}))?", word)) or int(ends[1]) > int(
            ends[2] or ends[1]
        ):
            raise InputError(f"--seeds has {word!r}. Give whole numbers or ranges, such as 1,2 or 1-4.")
        first, last = int(ends[1]), int(ends[2] or ends[1])
        limits.at_most("The number of seeds", len(found) + last - first + 1, limits.VIDEOS, "Ask for fewer.")
        found += range(first, last + 1)
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Video:
    """One row at one seed. `values` are set in the workflow, and `uploads` are sent first."""

    row: int
    seed: Any
    cells: list[str]
    values: list[tuple[Target, Any]]
    uploads: list[tuple[Target, Path]]

    @property
    def name(self) -> str:
        return f"row{self.row:03}" + f"_seed{self.seed}" * isinstance(self.seed, int)

    def prompt(self, graph: Graph, uploaded: Sequence[str]) -> Graph:
        graph = copy.deepcopy(graph)
        for target, value in self.values:
            target.set(graph, value)
        for (target, _), name in zip(self.uploads, uploaded, strict=True):
            target.set_file(graph, name)
        return graph

    def identity(self, graph: Graph) -> str:
        """A digest of all that decides the video, and not of its place in the table."""
        nodes = self.prompt(graph, [hashlib.sha256(path.read_bytes()).hexdigest() for _, path in self.uploads])
        decisive = {key: (node["class_type"], node["inputs"]) for key, node in nodes.items()}
        return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:32]


def _seed_inputs(graph: Graph, info: Info) -> list[Target]:
    found = []
    for key, node in graph.items():
        if node["inputs"].get("add_noise") not in ("disable", False):
            found += [
                inputs.target_of(graph, key, name, info) for name in ("seed", "noise_seed") if name in node["inputs"]
            ]
    return found


def _cell(target: Target, text: str, folder: Path) -> Any:
    """Returns a cell's value, or the path of the file that it names."""
    path = folder / Path(text.strip().replace("\\", "/")).expanduser() if target.takes_file else None
    if path and path.is_file():
        if (
            not (mimetypes.guess_type(path.name)[0] or "").startswith(("image", "video", "audio"))
            and path.suffix != ".webp"
        ):
            raise InputError(f"{path.name} is not a picture, a video or a sound.")
        return path
    if path and target.kind == "IMAGE":
        raise InputError(f"There is no picture {path}.")
    target.check(value := target.parse(text))
    return value


def _columns(table: Table, graph: Graph, info: Info) -> list[Target | None]:
    found: list[Target | None] = []
    for name in table.header:
        try:
            target = inputs.locate(graph, name, info) if "." in name else None
        except InputError as error:
            raise InputError(f"The header's column {name!r}: {error}") from None
        if target and target in found:
            raise InputError(f"The header has two columns for {target.label}. Remove one.")
        found.append(target)
    return found


def videos(
    table: Table, graph: Graph, info: Info, seeds: Sequence[int], uploads: list[tuple[Target, Path]]
) -> list[Video]:
    """Checks every row. One that has a seed of its own makes one video, and the others one for each of `seeds`."""
    columns, seeded, found, errors = _columns(table, graph, info), _seed_inputs(graph, info), [], []
    limits.at_most("The number of videos", len(table.rows) * max(1, len(seeds)), limits.VIDEOS, "Split the batch.")
    if seeds and not seeded:
        raise InputError("--seeds is given, but the workflow has no input called seed or noise_seed.")
    for each in seeded if seeds else ():
        each.check(max(seeds))
    for number, cells in table.rows.items():
        own = []
        for index, text in enumerate(cells):
            if not text.strip() or index in table.remarks:
                continue
            try:
                if index >= len(columns) or not (target := columns[index]):
                    raise InputError(
                        f"{text[:40]!r} is under no heading. Quote a cell that has {table.separator!r} in it."
                    )
                own.append((target, _cell(target, text, table.folder)))
            except (InputError, OSError, RuntimeError) as error:
                name = table.header[index] if index < len(columns) else ""
                errors.append(f"Row {number}, column {name or index + 1}: {error}")
        values, sent = ([each for each in own if isinstance(each[1], Path) == is_file] for is_file in (False, True))
        sent += [each for each in uploads if each[0].label not in {target.label for target, _ in own}]
        usual = [graph[each.node]["inputs"][each.name] for each in seeded]
        given = [value for target, value in own if target in seeded]
        for seed in given[:1] or seeds or [next((value for value in usual if not is_link(value)), "")]:
            chosen = [(target, seed) for target in seeded if seeds and not given]
            found.append(Video(number, seed, (cells + [""] * len(columns))[: len(columns)], values + chosen, sent))
    if errors:
        more = [f"... and {len(errors) - _NAMED_ERRORS} more."] * (len(errors) > _NAMED_ERRORS)
        raise InputError("\n".join(["Nothing was queued.", *errors[:_NAMED_ERRORS], *more]))
    return found


def _as_text(value: Any) -> str:
    """Marks with an apostrophe what a spreadsheet would take for a formula, or would round."""
    text = str(value)
    return f"'{text}" if re.match(r"\s*[=+@-]|[\t\r]|\d{12,}$", text) and not re.fullmatch(r"-\d{1,11}", text) else text


def write(path: Path, rows: Iterator[Sequence[Any]], separator: str) -> None:
    with files.replacing(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(map(_as_text, row) for row in rows)
