"""The formats of SparSP Export: their segments, and the finished files made of those without encoding again."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from sparsp_core import files
from sparsp_core.errors import InputError
from sparsp_core.video import mp4

_RGB, _BT709 = 0, 1
_SOUND_PIECE = 1 << 14  # samples


@dataclass(frozen=True)
class Format:
    """A codec in a container. `bits` is a busy video's size for each pixel, at a crf of 19 if it `takes_crf`."""

    name: str
    codec: str
    pixels: str
    container: str
    extension: str
    sound: str
    bits: float
    takes_crf: bool = False
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def rgb(self) -> bool:
        return not self.pixels.startswith("yuv")


# With no B-frames and closed groups, segments join as they are.
_X264 = {"preset": "medium", "x264-params": "bframes=0:stitchable=1:cpu-independent=1"}
_X265 = {"preset": "fast", "x265-params": "bframes=0:open-gop=0:log-level=error"}
FORMATS = {
    each.name: each
    for each in (
        Format("h264", "libx264", "yuv420p", "mp4", ".mp4", "aac", 0.5, True, _X264),
        Format("h265_10bit", "libx265", "yuv420p10le", "mp4", ".mp4", "aac", 0.4, True, _X265),
        Format("prores", "prores_ks", "yuv422p10le", "mov", ".mov", "pcm_s24le", 4, options={"profile": "3"}),
        Format("ffv1", "ffv1", "bgr0", "matroska", ".mkv", "pcm_s24le", 12, options={"level": "3", "g": "1"}),
        Format("png", "png", "rgb24", "mov", ".mov", "pcm_s24le", 16, options={"compression_level": "3"}),
    )
}


@dataclass(frozen=True)
class Sound:
    """Stereo samples in a raw file of floats, to be played at this `gain`."""

    path: Path
    rate: int
    gain: float

    def packets(self, stream: Any) -> Iterator[Any]:
        with self.path.open("rb") as file:
            for index, data in enumerate(iter(lambda: file.read(8 * _SOUND_PIECE), b"")):
                samples = (self.gain * np.frombuffer(data, np.float32)).clip(-1, 1)[None]
                frame = av.AudioFrame.from_ndarray(samples, format="flt", layout="stereo")
                frame.sample_rate, frame.pts = self.rate, index * _SOUND_PIECE
                yield from stream.encode(frame)
        yield from stream.encode()


@contextlib.contextmanager
def _writing(path: Path, container: str, options: Mapping[str, str] | None = None) -> Iterator[Any]:
    """Yields a container that becomes `path` once it is whole. Python writes it, so that a full disk is an error."""
    with (
        files.replacing(path, durable=True) as partial,
        partial.open("wb") as file,
        av.open(file, "w", format=container, options=dict(options or {})) as opened,
    ):
        yield opened


@dataclass(frozen=True)
class Encoding:
    """A format at a size, rate and quality."""

    format: Format
    width: int
    height: int
    fps: float
    crf: int

    def _configure(self, codec: Any) -> None:
        form = self.format
        codec.width, codec.height, codec.pix_fmt, codec.thread_type = self.width, self.height, form.pixels, "AUTO"
        codec.color_primaries = codec.color_trc = _BT709
        codec.colorspace, codec.color_range = (_RGB, ColorRange.JPEG) if form.rgb else (_BT709, ColorRange.MPEG)
        codec.options = {**form.options, **({"crf": str(max(1, self.crf))} if form.takes_crf else {})}

    def check(self) -> None:
        """Raises InputError unless this machine can encode it."""
        form, size = self.format, f"{self.width}x{self.height}"
        if form.codec not in av.codecs_available:
            raise InputError(
                f"format {form.name} needs the encoder {form.codec}, which this PyAV lacks. Choose another."
            )
        if not form.rgb and (self.width % 2 or (self.height % 2 and "420" in form.pixels)):
            raise InputError(f"The video would be {size}, but {form.name} needs even sides. Change scale, or use ffv1.")
        codec: Any = av.CodecContext.create(form.codec, "w")
        self._configure(codec)
        codec.time_base = 1 / mp4.frame_rate(self.fps)
        try:
            codec.open()
        except av.FFmpegError as error:
            raise InputError(f"{form.name} cannot encode {size} ({error}). Change scale or format.") from error

    def estimated_bytes(self, frames: int) -> int:
        quality = 2 ** ((19 - self.crf) / 6) if self.format.takes_crf else 1
        return round(frames * self.width * self.height * self.format.bits * quality / 8)

    def _converted(self, pixels: torch.Tensor, converter: VideoReformatter) -> av.VideoFrame:
        deep = "10" in self.format.pixels
        values: Any = (pixels.clamp(0, 1) * (65535 if deep else 255)).round_().contiguous().numpy()
        frame = av.VideoFrame.from_ndarray(
            values.astype(np.uint16 if deep else np.uint8), "rgb48le" if deep else "rgb24"
        )
        if self.format.rgb:
            return converter.reformat(frame, format=self.format.pixels)
        return converter.reformat(
            frame, format=self.format.pixels, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )

    def write_segment(self, path: Path, frames: Iterable[torch.Tensor]) -> None:
        """Encodes frames of [height, width, 3] in 0..1."""
        with _writing(path, self.format.container) as file:
            stream, converter = file.add_stream(self.format.codec, rate=mp4.frame_rate(self.fps)), VideoReformatter()
            self._configure(stream.codec_context)
            for index, pixels in enumerate(frames):
                frame = self._converted(pixels, converter)
                frame.pts = index
                with contextlib.suppress(AttributeError):  # ProRes takes them from the frame, where older PyAV has none
                    frame.color_primaries = frame.color_trc = _BT709
                file.mux(stream.encode(frame))
            file.mux(stream.encode())

    def join(
        self,
        segments: Sequence[Path],
        path: Path,
        sound: Sound | None,
        metadata: Mapping[str, Any],
        check: Callable[[], None],
    ) -> None:
        rate, form = mp4.frame_rate(self.fps), self.format
        options = {"movflags": "use_metadata_tags", **mp4.timescale(self.fps)}
        with _writing(path, form.container, None if form.container == "matroska" else options) as whole:
            whole.metadata.update({key: json.dumps(value) for key, value in metadata.items()})
            with av.open(str(segments[0])) as first:
                video = whole.add_stream_from_template(first.streams.video[0], opaque=True)
            if form.codec == "libx265":
                video.codec_tag = "hvc1"  # without which Apple's programs do not open it
            streams = [mp4.retimed(mp4.packets_of(segments, "video"), video, 0, 1, 1 / rate)]
            if sound:
                audio = whole.add_stream(form.sound, rate=sound.rate, layout="stereo")
                audio.bit_rate = 256_000
                streams.append(sound.packets(audio))
            for packet in mp4.in_time_order(*streams):
                check()
                whole.mux(packet)


def write_pictures(
    segments: Sequence[Path], folder: Path, name: str, sound: Sound | None, check: Callable[[], None]
) -> None:
    """Fills a folder with the pictures of PNG segments, in which each packet is a file, and with their sound."""
    for number, packet in enumerate((each for each in mp4.packets_of(segments, "video") if each.size), 1):
        check()
        (folder / f"{name}{number:06}.png").write_bytes(bytes(packet))
    if sound:
        with _writing(folder / f"{name}sound.wav", "wav") as file:
            for packet in sound.packets(file.add_stream("pcm_s24le", rate=sound.rate, layout="stereo")):
                file.mux(packet)
