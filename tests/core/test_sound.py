"""Sound on the video's time line: its borders, and a known tone on its way through segments and the final file."""

import math

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsp_core.blocks.streams import WithSound, even_borders, timed_borders
from sparsp_core.video import aac, mp4
from sparsp_core.video.sound import SceneSound, Soundtrack
from sparsp_core.video.stream import Segments, Stream

HERTZ, LEVEL = 441.7, 0.5  # it fits no packet, frame or segment a whole number of times


@pytest.mark.parametrize(
    ("rhythm", "fps", "per_second"), [((8,), 25, 25), ((8,), 23.976, 25), ((8,), 50, 25), ((1, 4, 4, 4, 4), 24, 40)]
)
def test_after_ten_minutes_sound_and_picture_are_within_half_a_frame_of_sound(rhythm, fps, per_second):
    starts = np.cumsum([0, *rhythm * round(600 * fps / sum(rhythm))]) / fps
    borders = timed_borders(starts[:-1], per_second, round(starts[-1] * per_second))
    assert np.abs(borders - starts * per_second).max() <= 0.5 + 1e-9


@given(st.integers(1, 9), st.integers(9, 40), st.sampled_from([2, 3]), st.data())
def test_rows_hold_each_latents_picture_and_sound(latents, frames, axis, data):
    picture = torch.randn(2, 3, latents, 2, 4)
    sound = torch.arange(frames * 60.0).view(frames, 2, 5, 6).movedim(0, axis)
    borders = even_borders(latents, frames)
    streams = WithSound(picture.shape, sound.shape, axis, borders)
    rows = streams.rows([picture, sound], range(latents))
    start = data.draw(st.integers(0, latents - 1))
    span = range(start, data.draw(st.integers(start + 1, latents)))
    seen, heard = streams.parts(rows[:, :, span.start : span.stop], span)
    assert torch.equal(seen, picture[:, :, span.start : span.stop])
    assert torch.equal(heard, sound.narrow(axis, borders[span.start], borders[span.stop] - borders[span.start]))


def tone(samples, rate):
    turns = 2 * math.pi * HERTZ * np.asarray(samples) / rate
    return LEVEL * np.stack([np.sin(turns), np.cos(turns)])


class Pictures:
    """A decoder with a frame for each latent."""

    busy = 0

    def __init__(self):
        self.ready = []

    def push(self, latents, last):
        self.ready.append(torch.zeros(1, latents.shape[2], 48, 48, 3, dtype=torch.uint8))

    def take(self):
        ready, self.ready = self.ready, []
        return ready


def streamed(folder, blocks, fps, rate, per_second, skipped=0.0, loudness=lambda _: 1, **more):
    """Its decoder is wrong near the ends of every piece, as one with convolutions is."""
    total, hop, pieces = math.ceil((sum(blocks) / fps + skipped) * per_second), rate // per_second, []

    def decode(frames):
        assert frames.stop <= scene.known
        pieces.append(len(frames))
        places = np.arange(frames.start * hop, frames.stop * hop)
        samples = tone(places, rate) * loudness(places / rate)
        samples[:, : rate * bool(frames.start)] = samples[:, samples.shape[1] - rate // 2 * (frames.stop < total) :] = 0
        return torch.from_numpy(samples)[None]

    scene = SceneSound(decode, total, skipped=skipped)
    sound = Soundtrack([scene], per_second, rate, fps, **more)
    segments = Segments(folder, fps, 30, lambda _: None, sound)
    stream = Stream(segments, Pictures(), lambda latents: latents, lambda: None)
    for index, (block, done) in enumerate(zip(blocks, np.cumsum(blocks), strict=True)):
        scene.known = total if index + 1 == len(blocks) else round((done / fps + skipped) * per_second)
        stream.add(torch.zeros(1, 1, block, 1, 1), last=index + 1 == len(blocks))
        segments.finish()
    stream.drain(segments.finish)
    assert max(pieces) < (max(blocks) / fps + 3.5) * per_second
    return segments


def joined(segments, fps):
    paths = [segment.path for segment in segments.written]
    mp4.join(paths, whole := paths[0].with_name("whole.mp4"), fps, {}, segments.opening(0))
    return whole


def heard(path):
    with av.open(str(path)) as file:
        return np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], 1)


def in_one_piece(samples, rate, path):
    """As the codec alone leaves them."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream("aac", rate=rate, layout="stereo")
        stream.bit_rate = 192_000
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32), format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode()])
    return heard(path)[:, : samples.shape[1]]


def worst_miss(got, expected):
    """In any 2 ms, as a share of the level. A click, a gap or a slip by one sample is above 5%."""
    miss = (got[:, : expected.shape[1]] - expected)[:, 2 * aac.PACKET : -2 * aac.PACKET]
    return np.sqrt(np.convolve((miss**2).mean(0), np.ones(64) / 64).max()) / LEVEL


@pytest.mark.parametrize(
    ("fps", "rate", "per_second", "skipped"), [(25, 24000, 25, 0), (23.976, 48000, 25, 0.64), (24, 32000, 40, 0)]
)
def test_a_tone_keeps_its_phase_and_level_across_the_joins(tmp_path, fps, rate, per_second, skipped):
    blocks = [41, 40, 8, 1, 64, 17]
    segments = streamed(tmp_path, blocks, fps, rate, per_second, skipped)
    assert [segment.frames for segment in segments.written] == blocks
    whole = joined(segments, fps)
    got, length, first = heard(whole), round(sum(blocks) / fps * rate), round(skipped * rate)
    assert 0 <= got.shape[1] - length < aac.PACKET
    played = tone(range(first, first + length), rate)
    unbroken = in_one_piece(played, rate, tmp_path / "unbroken.m4a")
    assert (
        worst_miss(got, unbroken[:, : -aac.LOOKAHEAD]) < 0.005 < 0.03 < worst_miss(got, unbroken[:, 1 : -aac.LOOKAHEAD])
    )
    assert worst_miss(got, played) < 0.15  # the codec's own roughness
    assert len(mp4.read_planes(whole)) == sum(blocks)


@pytest.mark.parametrize("blocks", [[48], [48, 48, 48]])
@pytest.mark.parametrize("normalised", [False, True])
def test_the_saved_sound_has_its_whole_level_from_the_first_sample(tmp_path, blocks, normalised):
    """It swells, so that no piece has the level of the whole."""

    def loudness(seconds):
        return 0.8 + seconds * (0.8 if normalised else 0.1)

    segments = streamed(tmp_path, blocks, 24, 32000, 40, loudness=loudness, normalised=normalised)
    places = np.arange(sum(blocks) * 32000 // 24)
    played = tone(places, 32000) * loudness(places / 32000)
    played /= max(1, 5 * played.std() * normalised)
    got = heard(joined(segments, 24))
    assert 0 <= got.shape[1] - len(places) < aac.PACKET
    assert got[:, : len(places)].std() == pytest.approx(played.std(), rel=0.01)
    assert np.abs(got[:, :512] - played[:, :512]).mean() < 0.05 * np.abs(played[:, :512]).mean()
    assert worst_miss(got, played) < 0.15


def test_nan_is_silent_and_is_reported_with_its_time(tmp_path):
    def loudness(seconds):
        return np.where((seconds >= 2.5) & (seconds < 3), np.nan, 1)

    found = []
    got = heard(joined(streamed(tmp_path, [48, 48], 24, 32000, 40, 0, loudness, on_nan=found.append), 24))
    assert found == [2.5]
    assert np.abs(got[:, 83_000:93_000]).max() < 1e-3 < 0.3 < got[:, 100_000:120_000].std()


def packet_times(path, first_frame, fps):
    with av.open(str(path)) as file:
        rate, packets = file.streams.audio[0].rate, [p for p in file.demux() if p.size]
        assert min(p.pts for p in packets if p.stream.type == "video") == 0
        return [round((first_frame / fps + p.pts * p.time_base) * rate) for p in packets if p.stream.type == "audio"]


def test_segments_and_drafts_place_their_packets_where_a_player_needs_them(tmp_path):
    segments = streamed(tmp_path, [41, 40, 33], 25, 24000, 25).written
    times = [packet_times(segment.path, segment.first_frame, 25) for segment in segments]
    assert np.array_equal(np.concatenate(times), aac.PACKET * np.arange(math.ceil(114 * 960 / aac.PACKET)))
    draft, silence = tmp_path / "draft.mp4", aac.silence(range(41, 81), 25, 24000)
    mp4.write_draft(draft, np.zeros((5, 8, 8, 3), np.uint8), 40 / 25, silence)
    assert packet_times(draft, 41, 25) == times[1]
    assert not heard(draft).any()
