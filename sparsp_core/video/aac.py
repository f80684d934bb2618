"""A run's sound as one AAC stream, whose packets are dealt out to its segments. So they join without a gap."""

import functools
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np

PACKET = 1024  # samples
LOOKAHEAD = 4 * PACKET  # what the encoder must have heard beyond a packet's start
_BIT_RATE = 192_000


@dataclass(frozen=True)
class Track:
    """A segment's AAC packets. The first starts `offset` samples after its first frame, and the last ends after it."""

    rate: int
    offset: int
    packets: list[bytes]


def sample_at(frame: int, fps: float, rate: int) -> int:
    return round(frame * rate / fps)


def _starting_in(frames: range, fps: float, rate: int) -> tuple[int, int]:
    """The offset and the number of the packets that start during these frames."""
    start, stop = (sample_at(frame, fps, rate) for frame in (frames.start, frames.stop))
    return -start % PACKET, -start // PACKET - -stop // PACKET


class Encoder:
    """A stereo AAC encoder. `priming` is the packet before the first, without which a decoder fades that one in."""

    def __init__(self, rate: int) -> None:
        self._codec: Any = av.CodecContext.create("aac", "w")
        self._codec.sample_rate, self._codec.layout, self._codec.format = rate, "stereo", "fltp"
        self._codec.bit_rate, self._codec.time_base = _BIT_RATE, Fraction(1, rate)
        self._rate, self._heard, self.packets = rate, 0, list[bytes]()
        self.priming = b""

    def hear(self, samples: Any) -> None:
        """Encodes an array of [2, samples]."""
        if samples.shape[1]:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format="fltp", layout="stereo")
            frame.sample_rate, frame.pts, frame.time_base = self._rate, self._heard, self._codec.time_base
            self._heard += samples.shape[1]
            for packet in self._codec.encode(frame):
                if packet.pts < 0:
                    self.priming = bytes(packet)
                else:
                    self.packets.append(bytes(packet))

    def track(self, frames: range, fps: float) -> Track:
        """Takes the packets for the next segment."""
        offset, count = _starting_in(frames, fps, self._rate)
        assert count <= len(self.packets)
        taken, self.packets = self.packets[:count], self.packets[count:]
        return Track(self._rate, offset, taken)


@functools.cache
def _silent_packet(rate: int) -> bytes:
    encoder = Encoder(rate)
    encoder.hear(np.zeros((2, 2 * LOOKAHEAD), np.float32))
    return encoder.packets[-1]


def silence(frames: range, fps: float, rate: int) -> Track:
    """Returns a silent track for a draft, which must have the tracks and packet times of the segment replacing it."""
    offset, count = _starting_in(frames, fps, rate)
    return Track(rate, offset, [_silent_packet(rate)] * count)
