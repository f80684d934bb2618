"""Segments and the joined file, read back with FFmpeg."""

import json
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from sparsp_core.video import mp4

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")
COLOURS = [(255, 0, 0), (0, 200, 0), (20, 40, 250), (128, 128, 128), (250, 240, 30)]


def packets(path):
    with av.open(str(path)) as file:
        return [(bytes(p), p.pts * p.time_base) for p in file.demux(video=0) if p.size]


@pytest.mark.parametrize("fps", [16, 24000 / 1001])
def test_segments_join_without_encoding_again_gaps_or_a_shift_in_colour(tmp_path, fps):
    frames = [np.full((32, 48, 3), colour, np.uint8) for colour in COLOURS * 3]
    segments = [tmp_path / f"{index}.mp4" for index in range(3)]
    for path, part in zip(segments, (frames[:1], frames[1:14], frames[14:]), strict=True):
        mp4.write_segment(path, part, fps, 10, lambda: None)
    mp4.join(segments, whole := tmp_path / "whole.mp4", fps, {"workflow": {"id": "é"}})
    assert [data for data, _ in packets(whole)] == [data for path in segments for data, _ in packets(path)]
    rate = Fraction(16) if fps == 16 else Fraction(24000, 1001)
    assert [time for _, time in packets(whole)] == [index / rate for index in range(15)]
    with av.open(str(whole)) as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (
            "h264",
            1,
            1,
            1,
            1,
        )
        assert file.streams.video[0].duration * file.streams.video[0].time_base == 15 / rate
        assert codec.profile == "High"
        assert json.loads(file.metadata["workflow"]) == {"id": "é"}
        lumas = [int(frame.to_ndarray()[0, 0]) for frame in file.decode(video=0)]
    assert lumas == pytest.approx(
        [16 + 219 * (0.2126 * r + 0.7152 * g + 0.0722 * b) / 255 for r, g, b in COLOURS * 3], abs=2
    )


def test_a_lower_crf_makes_a_larger_file(tmp_path):
    frames = list(np.random.default_rng(0).integers(0, 255, (4, 32, 32, 3), np.uint8))
    for crf in (0, 40):
        mp4.write_segment(tmp_path / f"{crf}.mp4", frames, 16, crf, lambda: None)
    assert (tmp_path / "0.mp4").stat().st_size > 2 * (tmp_path / "40.mp4").stat().st_size


ENCODE_A_PAN = """
import pathlib, sys, numpy as np
from sparsp_core.video import mp4
random = np.random.default_rng(0)
picture = random.integers(9, 246, (60, 104, 3)).repeat(8, 0).repeat(8, 1)
frames = [(np.roll(picture, x, 1) + random.integers(-9, 9, picture.shape)).astype(np.uint8) for x in range(8)]
mp4.write_segment(pathlib.Path(sys.argv[1]), frames, 16, 19, lambda: None)
"""


def test_the_same_frames_make_the_same_file_whatever_the_heap_held(tmp_path):
    for filling in ("1", "200"):  # glibc fills new memory with this byte's complement
        subprocess.run(
            [sys.executable, "-c", ENCODE_A_PAN, tmp_path / filling],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "MALLOC_PERTURB_": filling},
            check=True,
        )
    assert packets(tmp_path / "1") == packets(tmp_path / "200")


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
def test_a_segment_or_a_video_that_does_not_fit_on_the_disk_is_an_error(tmp_path, share):
    resource = pytest.importorskip("resource")
    frames, segment = np.random.default_rng(0).integers(0, 255, (16, 64, 64, 3), np.uint8), tmp_path / "segment.mp4"
    mp4.write_segment(segment, frames, 16, 19, lambda: None)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * segment.stat().st_size), limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            mp4.write_segment(tmp_path / "cut.mp4", frames, 16, 19, lambda: None)
        with pytest.raises(OSError, match="too large"):
            mp4.join([segment], tmp_path / "joined.mp4", 16, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
