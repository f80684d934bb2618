"""Ranks as threads of this process, so that a test can give each its own kernel and watch what it does."""

import collections
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

from sparsp_core.attention import rank as rank_module
from sparsp_core.attention.cache import FeatureCache


class Threads:
    """`kernels` has a Choice for each rank. `sent` counts the messages of each tag."""

    def __init__(self, kernels, device):
        self.kernels, self.device, self.sent = kernels, device, collections.Counter()
        self._caches = [FeatureCache() for _ in kernels]
        self._boxes = {}

    def _box(self, *address):
        return self._boxes.setdefault(address, queue.SimpleQueue())

    def _peers(self, link, _):
        def send(ranks, tag, tensors):
            for reader in ranks:
                self.sent[tag] += 1
                self._box(link.mesh.me, reader, tag).put(tensors)

        return SimpleNamespace(send=send, receive=lambda rank, tag: self._box(rank, link.mesh.me, tag).get(timeout=30))

    def run(self, job, work):
        """What `work` gives on each rank. It is handed a function that starts the job there and returns the Rank."""
        mine = threading.local()

        def serve(index):
            mine.choice = self.kernels[index]
            meter = SimpleNamespace(counts=collections.Counter(), sample_memory=lambda: None)
            link = SimpleNamespace(mesh=SimpleNamespace(me=index), device=self.device, meter=meter)
            return work(lambda: rank_module.Rank(job, link, self._caches[index], lambda keys, _: keys))

        with (
            mock.patch.object(rank_module, "Ranks", self._peers),
            mock.patch.object(rank_module, "choose", lambda *_: mine.choice),
            ThreadPoolExecutor(len(self.kernels)) as threads,
        ):
            return list(threads.map(serve, range(len(self.kernels))))
