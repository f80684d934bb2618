"""Finished blocks on their way to the encoder."""

import threading

import torch

from sparsp_core.video import mp4
from sparsp_core.video.stream import Segments, Stream


class AtOnce:
    """Like a VAE on the host, it has the frames as soon as it is given the latents."""

    busy = 0

    def __init__(self):
        self.ready, self.pushed = [], 0

    def push(self, latents, last):
        self.pushed += 1
        self.ready.append(torch.zeros(1, latents.shape[2], 2, 2, 3, dtype=torch.uint8))

    def take(self):
        ready, self.ready = self.ready, []
        return ready


def test_the_backlog_of_a_resumed_run_is_decoded_only_as_fast_as_it_is_encoded(monkeypatch, tmp_path):
    decoder, may_encode, woken, ahead = AtOnce(), threading.Event(), threading.Semaphore(0), []
    segments = Segments(tmp_path, 16, 19, lambda segment: ahead.append(decoder.pushed - segment.index))
    monkeypatch.setattr(mp4, "write_segment", lambda *_: may_encode.wait())
    stream = Stream(segments, decoder, lambda latents: latents, woken.release)
    for block in range(30):
        stream.add(torch.zeros(1, 1, 2, 1, 1), last=block == 29)
    may_encode.set()
    stream.drain(woken.acquire)
    segments.close()
    assert [segment.first_frame for segment in segments.written] == list(range(0, 60, 2))
    assert max(ahead) == 2
