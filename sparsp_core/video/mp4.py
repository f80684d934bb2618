"""H.264 segments that play by themselves, and the whole video made of them without encoding again."""

import heapq
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from sparsp_core import files
from sparsp_core.video.aac import PACKET, Track

# Fragments are what a browser's media source takes. With no B-frames, segments join without a gap.
_FRAGMENTED = {"movflags": "frag_keyframe+empty_moov+default_base_moof"}
# Without all three, the muxer moves the first packet of sound to the segment's beginning.
_WITH_SOUND = {
    "movflags": f"{_FRAGMENTED['movflags']}+frag_discont",
    "use_editlist": "0",
    "avoid_negative_ts": "disabled",
}
# The preset gives the High profile, whose name PyAV 14.2 does not take.
# Without cpu-independent, x264's AVX-512 rate control gives a file that depends on what the heap held before.
_X264 = {"preset": "fast", "x264-params": "bframes=0:stitchable=1:cpu-independent=1"}
# The transform and the entropy coder keep it in the High profile, which a browser's buffer was opened for.
_X264_DRAFT = {"preset": "ultrafast", "qp": "22", "x264-params": "8x8dct=1:cabac=1:threads=1"}
_LEAST_PIXELS = 48  # on a side, for Windows' decoder
_BT709 = 1


def frame_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def timescale(fps: float) -> dict[str, str]:
    """The muxer's option for a number of ticks in a second at which every frame's time is exact."""
    ticks = frame_rate(fps).numerator
    return {"video_track_timescale": str(ticks * -(-10_000 // ticks))}


def in_time_order(*streams: Iterable[Any]) -> Iterator[Any]:
    return heapq.merge(*streams, key=lambda packet: packet.pts * packet.time_base)


def retimed(packets: Iterable[Any], stream: Any, first: int, each: int, unit: Fraction) -> Iterator[Any]:
    for index, packet in enumerate(packet for packet in packets if packet.size):
        packet.stream, packet.time_base, packet.duration = stream, unit, each
        packet.pts = packet.dts = first + index * each
        yield packet


def _encode(
    path: Path, frames: Iterable[av.VideoFrame], fps: float, options: Mapping[str, str], sound: Track | None
) -> None:
    content = io.BytesIO()  # FFmpeg would not tell of a disk that fills as it writes the last fragment
    with av.open(content, "w", format="mp4", options=_WITH_SOUND if sound else _FRAGMENTED) as file:
        stream = file.add_stream("libx264", rate=frame_rate(fps), options=dict(options))
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range, codec.pix_fmt = ColorRange.MPEG, "yuv420p"

        def pictures() -> Iterator[Any]:
            for index, frame in enumerate(frames):
                if not index:
                    codec.height, codec.width = frame.height, frame.width
                frame.pts = index
                yield from stream.encode(frame)
            yield from stream.encode()

        heard: Iterable[Any] = ()
        if sound:
            audio = file.add_stream("aac", rate=sound.rate, layout="stereo")
            heard = retimed(map(av.Packet, sound.packets), audio, sound.offset, PACKET, Fraction(1, sound.rate))
        for packet in in_time_order(pictures(), heard):
            file.mux(packet)
    path.write_bytes(content.getbuffer())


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


def write_segment(
    path: Path, frames: Iterable[Any], fps: float, crf: int, check: Callable[[], None], sound: Track | None = None
) -> None:
    """Encodes `frames`, which are RGB arrays of bytes, as one segment."""
    _encode(path, _converted(frames, check), fps, _at(crf), sound)


def write_draft(path: Path, pictures: Any, seconds: float, sound: Track | None = None) -> None:
    """Encodes a few small `pictures` as a draft, spread evenly over `seconds`."""
    count, height, width, _ = pictures.shape
    scale = -(-_LEAST_PIXELS // min(height, width))
    scale += scale * height % 2 or scale * width % 2
    _encode(path, _converted(pictures, lambda: None, scale), count / seconds, _X264_DRAFT, sound)


def enlarge(
    draft: Path,
    path: Path,
    frames: int,
    size: tuple[int, int],
    fps: float,
    crf: int,
    check: Callable[[], None],
    sound: Track | None = None,
) -> None:
    """Encodes a draft again as a segment that can be joined to the final ones, whose width and height are `size`."""

    def repeated(pictures: list[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        scaler = VideoReformatter()
        for index, picture in enumerate(pictures):
            check()
            planes = scaler.reformat(picture, *size).to_ndarray()
            for _ in range(index * frames // len(pictures), (index + 1) * frames // len(pictures)):
                yield av.VideoFrame.from_ndarray(planes, format="yuv420p")

    with av.open(str(draft)) as file:
        _encode(path, repeated(list(file.decode(video=0))), fps, _at(crf), sound)


def size_of(path: Path) -> tuple[int, int]:
    with av.open(str(path)) as file:
        return file.streams.video[0].width, file.streams.video[0].height


def packets_of(segments: Sequence[Path], kind: str) -> Iterator[Any]:
    for segment in segments:
        with av.open(str(segment)) as piece:
            yield from piece.demux(getattr(piece.streams, kind)[0])


def _sound(segments: Sequence[Path], opening: Sequence[bytes]) -> Iterator[Any]:
    given = map(av.Packet, opening)
    yield from itertools.islice(given, 1)
    yield from (next(given, packet) for packet in packets_of(segments, "audio") if packet.size)


def _mux(
    segments: Sequence[Path], path: Path, fps: float, metadata: Mapping[str, Any], opening: Sequence[bytes]
) -> None:
    options = {"movflags": "use_metadata_tags+faststart", **timescale(fps)}
    with av.open(str(path), "w", format="mp4", options=options) as whole:
        whole.metadata.update({key: json.dumps(value) for key, value in metadata.items()})
        with av.open(str(segments[0])) as first:
            # Without opaque, PyAV 14.2 opens an encoder, whose header makes the muxer drop every frame.
            video, *audio = (whole.add_stream_from_template(stream, opaque=True) for stream in first.streams)
            rates = [stream.rate for stream in first.streams.audio]
        streams = [retimed(packets_of(segments, "video"), video, 0, 1, 1 / frame_rate(fps))]
        for stream, rate in zip(audio, rates, strict=True):
            first_sample = -PACKET if opening else 0
            streams.append(retimed(_sound(segments, opening), stream, first_sample, PACKET, Fraction(1, rate)))
        for packet in in_time_order(*streams):
            whole.mux(packet)


def join(
    segments: Sequence[Path], path: Path, fps: float, metadata: Mapping[str, Any], opening: Sequence[bytes] = ()
) -> None:
    """Joins segments into one file without encoding them again.

    `opening` is the sound's priming packet, which is not played, and any that replace the segments' first ones.
    """
    try:
        with files.replacing(path, durable=True) as partial:
            _mux(segments, partial, fps, metadata, opening)
    except PermissionError:  # another program holds the temporary file, and does not even let it be read
        _mux(segments, path, fps, metadata, opening)
        files.flush(path)


def read_planes(path: Path) -> list[Any]:
    """Each frame's Y, U and V bytes as they are stored, which no version of PyAV converts with the wrong matrix."""
    with av.open(str(path)) as file:
        return [frame.to_ndarray().reshape(-1) for frame in file.decode(video=0)]
