"""H.264 segments that play by themselves, and the whole video made of them without encoding again."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

# Fragments are what a browser's media source takes. With no B-frames, segments join without a gap.
_FRAGMENTED = {"movflags": "frag_keyframe+empty_moov+default_base_moof"}
# The preset gives the High profile, whose name PyAV 14.2 does not take.
# Without cpu-independent, x264's AVX-512 rate control gives a file that depends on what the heap held before.
_X264 = {"preset": "fast", "x264-params": "bframes=0:stitchable=1:cpu-independent=1"}
# The transform and the entropy coder keep it in the High profile, which a browser's buffer was opened for.
_X264_DRAFT = {"preset": "ultrafast", "qp": "22", "x264-params": "8x8dct=1:cabac=1:threads=1"}
_LEAST_PIXELS = 48  # on a side, for Windows' decoder
_BT709 = 1


def frame_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def _encode(path: Path, frames: Iterable[av.VideoFrame], fps: float, options: Mapping[str, str]) -> None:
    with av.open(str(path), "w", format="mp4", options=_FRAGMENTED) as file:
        stream = file.add_stream("libx264", rate=frame_rate(fps), options=dict(options))
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range, codec.pix_fmt = ColorRange.MPEG, "yuv420p"
        for index, frame in enumerate(frames):
            if not index:
                codec.height, codec.width = frame.height, frame.width
            frame.pts = index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def _at(crf: int) -> dict[str, str]:
    return {**_X264, "crf": str(max(1, crf))}  # at a crf of 0, x264 leaves the profiles that browsers play


def _converted(frames: Iterable[Any], check: Callable[[], None], scale: int = 1) -> Iterator[av.VideoFrame]:
    converter = VideoReformatter()
    for pixels in frames:
        check()
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
        size = (scale * frame.width, scale * frame.height)
        yield converter.reformat(
            frame, *size, "yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )


def write_segment(path: Path, frames: Iterable[Any], fps: float, crf: int, check: Callable[[], None]) -> None:
    """`frames` are RGB arrays of bytes."""
    _encode(path, _converted(frames, check), fps, _at(crf))


def write_draft(path: Path, pictures: Any, seconds: float) -> None:
    """A few small `pictures`, spread evenly over that time."""
    count, height, width, _ = pictures.shape
    scale = -(-_LEAST_PIXELS // min(height, width))
    scale += scale * height % 2 or scale * width % 2
    _encode(path, _converted(pictures, lambda: None, scale), count / seconds, _X264_DRAFT)


def enlarge(
    draft: Path, path: Path, frames: int, size: tuple[int, int], fps: float, crf: int, check: Callable[[], None]
) -> None:
    """A draft as a segment that can be joined to the final ones, whose width and height are `size`."""

    def repeated(pictures: list[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        scaler = VideoReformatter()
        for index, picture in enumerate(pictures):
            check()
            planes = scaler.reformat(picture, *size).to_ndarray()
            for _ in range(index * frames // len(pictures), (index + 1) * frames // len(pictures)):
                yield av.VideoFrame.from_ndarray(planes, format="yuv420p")

    with av.open(str(draft)) as file:
        _encode(path, repeated(list(file.decode(video=0))), fps, _at(crf))


def size_of(path: Path) -> tuple[int, int]:
    with av.open(str(path)) as file:
        return file.streams.video[0].width, file.streams.video[0].height


def join(segments: Sequence[Path], path: Path, fps: float, metadata: Mapping[str, Any]) -> None:
    partial, frame = path.with_name(f"{path.name}.partial"), 0
    ticks = frame_rate(fps).numerator  # in a second, so that every frame's time is exact
    options = {"movflags": "use_metadata_tags+faststart", "video_track_timescale": str(ticks * -(-10_000 // ticks))}
    try:
        with av.open(str(partial), "w", format="mp4", options=options) as whole:
            whole.metadata.update({key: json.dumps(value) for key, value in metadata.items()})
            stream = None
            for segment in segments:
                with av.open(str(segment)) as piece:
                    if stream is None:
                        # Without opaque, PyAV 14.2 opens an encoder, whose header makes the muxer drop every frame.
                        stream = whole.add_stream_from_template(piece.streams.video[0], opaque=True)
                    for packet in piece.demux(video=0):
                        if packet.size:
                            packet.stream, packet.time_base = stream, 1 / frame_rate(fps)
                            packet.pts = packet.dts = frame
                            packet.duration = 1
                            whole.mux(packet)
                            frame += 1
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_planes(path: Path) -> list[Any]:
    """Each frame's Y, U and V bytes as they are stored, which no version of PyAV converts with the wrong matrix."""
    with av.open(str(path)) as file:
        return [frame.to_ndarray().reshape(-1) for frame in file.decode(video=0)]
