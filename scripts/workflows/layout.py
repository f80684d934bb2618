"""Where a workflow's nodes go: in columns, so that all of it opens with readable text in a window of 1366 x 768.

The editor fits a template into three quarters of its canvas, and draws no text below a scale of 4/7. Each node gets
the room that it takes in Nodes 2.0, which draws it taller than it is saved.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

TITLE, WIDTH, FOLDED = 30, 290, 42
_MOST_WIDTH, _MOST_HEIGHT = 1770, 930
_GAP, _MARGIN, _HEADER = 10, 10, 44
_UNDER_NOTICES = 290  # the editor puts them at the top right
_BETWEEN = 2 * _MARGIN + 4
_LEAST_WIDTH = 225  # in Nodes 2.0


@dataclass(frozen=True)
class Box:
    """`room` is the height that Nodes 2.0 gives the node, with its title."""

    node: dict[str, Any]
    room: int


Column = list[tuple[str, list[Box]]]


def _height(column: Column) -> int:
    return sum(_HEADER + _MARGIN + sum(box.room + _GAP for box in boxes) for _, boxes in column)


def _findings(column: Column) -> bool:
    last = column[-1][1][-1]
    unsaved = last.room - TITLE - last.node["size"][1]
    one_width = len({box.node["size"][0] for _, boxes in column for box in boxes}) == 1
    return one_width and _height(column) - _HEADER - _MARGIN - _GAP - unsaved <= _MOST_HEIGHT


def _width(column: Column) -> int:
    return column[0][1][0].node["size"][0]


def _columns(groups: Mapping[str, Sequence[Box]], whole_groups: bool) -> list[Column]:
    columns: list[Column] = [[]]
    for title, boxes in groups.items():
        if whole_groups and columns[-1] and not _findings([*columns[-1], (title, list(boxes))]):
            columns.append([])
        for box in boxes:
            column = columns[-1]
            begun = column and column[-1][0] == title
            longer = [*column[:-1], (title, [*column[-1][1], box])] if begun else [*column, (title, [box])]
            columns[-1:] = [longer] if not column or _findings(longer) else [column, [(title, [box])]]
    return columns


def _excess(columns: Sequence[Column], note: Mapping[str, Any]) -> int:
    return sum(_width(column) + _BETWEEN for column in columns) + _MARGIN + note["size"][0] - _MOST_WIDTH


def _narrow(columns: Sequence[Column], excess: int) -> None:
    plain = [column for column in columns if _width(column) == WIDTH]
    if (width := WIDTH - math.ceil(excess / len(plain))) < _LEAST_WIDTH:
        raise ValueError(f"{len(columns)} columns of nodes would open too small to read.")
    for box in (box for column in plain for _, boxes in column for box in boxes):
        box.node["size"][0] = width


def place(groups: Mapping[str, Sequence[Box]], note: dict[str, Any]) -> list[dict[str, Any]]:
    """Give each node its `pos`, and return the groups' frames. The note keeps the player clear of the minimap."""
    columns = _columns(groups, whole_groups=True)
    if _excess(columns, note) > 0:
        columns = _columns(groups, whole_groups=False)
    if (excess := _excess(columns, note)) > 0:
        _narrow(columns, excess)
    frames: list[dict[str, Any]] = []
    left = 0
    for column in columns:
        top = 0
        for title, boxes in column:
            height = _height([(title, boxes)])
            bounding = [left, top, _width(column) + 2 * _MARGIN, height - _MARGIN]
            frames.append({"id": len(frames) + 1, "title": title, "bounding": bounding, "color": "#3f789e"})
            for index, box in enumerate(boxes):
                box.node["pos"] = [left + _MARGIN, top + _HEADER + TITLE + sum(b.room + _GAP for b in boxes[:index])]
            top += height
        left += _width(column) + _BETWEEN
    note["pos"] = [left + _MARGIN, _UNDER_NOTICES]
    return frames
