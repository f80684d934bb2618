"""A VAE on a pool's workers: what it needs of them, how they divide it, and the requests that decode with it."""

import collections
import contextlib
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsp_core.host import mismatch
from sparsp_core.host.decode import blueprint as blueprints
from sparsp_core.host.engine.pools import Warm
from sparsp_core.host.families import vaes
from sparsp_core.host.mismatch import UnfitVaeError
from sparsp_core.host.model import versions
from sparsp_core.host.runner.bands import LEAST_ROWS
from sparsp_core.host.runner.requests import Arrange, Decode, LoadDecoder, Split, TimeDecoder, TryDecoder
from sparsp_core.network.shipper import Cargo
from sparsp_core.plan import shares
from sparsp_core.plan.work import Card, Decoding
from sparsp_core.pool import ram
from sparsp_core.pool.failure import RequestError
from sparsp_core.pool.pool import Pending, Pool
from sparsp_core.transport.master import Contents, Master, Need, State, lay_out
from sparsp_core.transport.regions import Region

_CACHE = 0.35  # the share of a carried decoder's peak that stays between its pieces
_CARRIED_LATENTS = 5  # with more, a carried decoder needs no more memory
REQUESTS = (LoadDecoder, TryDecoder, TimeDecoder, Decode)

_failures: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()  # by the VAE's network


@contextlib.contextmanager
def left_to_host(vae: Any, error: RequestError) -> Iterator[UnfitVaeError]:
    """Keep a VAE that failed on a worker from the workers: in this block, and for good if it would fail again."""
    logging.warning(mismatch.LOGGED, exc_info=error)
    _failures[vae.first_stage_model] = str(unfit := mismatch.of_vae(error))
    try:
        yield unfit
    finally:
        if not mismatch.is_lasting(error):
            del _failures[vae.first_stage_model]


class _Copy:
    """A decoder's weights, which all workers map. `problems` is what its trials found, by the number of workers."""

    @mismatch.raised_as(mismatch.of_vae)
    def __init__(self, network: Any, blueprint: blueprints.Blueprint, version: int) -> None:
        self.source, self.problems = (weakref.ref(network), blueprint, version), dict[int, str]()
        states = dict(blueprints.states(network))
        (part,) = lay_out([{path: Need.of(state) for path, state in states.items()}])
        if part.stop > ram.free_bytes()[1]:
            raise UnfitVaeError(f"needs {part.stop / 1e9:.1f} GB of RAM for the workers' copy, which is not free")
        self._region = Region(part.stop)
        self.contents = Contents(self._region.address, None, (part,))
        self.cargo, self.machines = Cargo(Master(self.contents, self._region.memory)), set[str]()
        self.cargo.master.write(0, states.items(), State.FINAL)


def _problem(pool: Pool, trial: TryDecoder) -> str:
    """The first that a worker finds. The other may be waiting for that one's edges, and is told to give up."""
    pending = pool.submit(trial.split.workers, trial)
    while not pending.done and not any(pending.replies.values()):
        pool.pump()
    if not pending.done:
        pool.void(spare=Arrange)
    return max(pending.replies.values())


class Spread:
    """For latents of this `shape`. Making one raises UnfitVaeError for a VAE that workers cannot run."""

    @mismatch.raised_as(mismatch.of_vae)
    def __init__(self, vae: Any, shape: Sequence[int]) -> None:
        self._vae, self._shape = vae, tuple(shape)
        self._network: Any = getattr(vae, "first_stage_model", None)  # another pack's VAE need only have `decode`
        if not (family := vaes.family_of(self._network)):
            raise UnfitVaeError("is not of a kind that SparSP can divide")
        if self._network in _failures:
            raise UnfitVaeError(_failures[self._network])
        if len(shape) != 5 or not all(shape):
            raise UnfitVaeError("was not given the latents of a video")
        self.family, self._blueprint = family, blueprints.describe(vae)
        self.carries, self._layers = family.carries(self._network), family.layers(self._network)
        self._units, self._least = (shape[3], LEAST_ROWS) if self._layers is None else (len(self._layers), 1)
        self.most = max(1, self._units // self._least)

    @mismatch.raised_as(mismatch.of_vae)
    def needs(self, latents: int) -> Decoding:
        """When it is given so many `latents` at a time."""
        vae, (batch, channels, length, *cells) = self._vae, self._shape
        piece = (1, channels, min(length, _CARRIED_LATENTS if self.carries else latents), *cells)
        peak = self.family.narrowness(self._network) * vae.memory_used_decode(piece, vae.vae_dtype)
        tensors = [t for _, state in blueprints.states(self._network) for t in state.values() if isinstance(t, Tensor)]
        weights, kept = sum(tensor.nbytes for tensor in tensors), _CACHE * peak * self.carries
        if self._layers is not None:
            return Decoding(whole=int(peak), memory=weights, most=self.most)
        return Decoding(whole=weights, memory=int(batch * kept), passing=int(peak - kept), most=self.most)

    def divide(self, needs: Decoding, cards: Sequence[Card], workers: Sequence[int]) -> dict[int, range]:
        job = shares.Divisible(self._units, self._least, needs.whole, needs.memory + needs.passing)
        return shares.divide(job, cards, workers)

    def split(self, parts: Mapping[int, range], warm: Warm) -> Split:
        """In fp32 if the VAE is in bf16 and one of the cards has none."""
        bf16 = all(warm.started.speeds.by_worker[worker]["bf16"] for worker in parts)
        dtype = self._vae.vae_dtype if self._vae.vae_dtype != torch.bfloat16 or bf16 else torch.float32
        return Split(workers=tuple(parts), cuts=(0, *(part.stop for part in parts.values())), dtype=dtype)

    def load(self, warm: Warm, workers: Sequence[int]) -> None:
        """Have these workers' machine map it, and two of them try it. It raises UnfitVaeError if that goes wrong."""
        pool, trying = warm.pool, workers[:2]
        version = versions.of_weights(self._vae.patcher)
        if not warm.decoder or warm.decoder.source != (weakref.ref(self._network), self._blueprint, version):
            warm.decoder = None
            pool.call(pool.everyone, LoadDecoder({}, None))
            warm.decoder = _Copy(self._network, self._blueprint, version)
        copy, machine = warm.decoder, pool.devices[workers[0]].place
        if machine not in copy.machines:
            if site := pool.sites.get(machine):
                site.shipper.send([(copy.cargo, [0])])
            contents = site.shipper.mirrored(copy.cargo) if site else copy.contents
            pool.call(pool.machines[machine], LoadDecoder(self._blueprint, contents))
            copy.machines.add(machine)
        if len(trying) not in warm.decoder.problems:
            parts = {worker: range(n * self._least, (n + 1) * self._least) for n, worker in enumerate(trying)}
            shape = (1, self._shape[1], self.family.shortest, len(trying) * LEAST_ROWS, LEAST_ROWS)
            warm.decoder.problems[len(trying)] = _problem(pool, TryDecoder(self.split(parts, warm), shape))
        if problem := warm.decoder.problems[len(trying)]:
            raise UnfitVaeError(problem)

    def seconds(self, warm: Warm, parts: Mapping[int, range], cards: Sequence[Card], alone: int) -> tuple[float, float]:
        """For one latent of each video: on these workers together, and on the worker `alone`."""
        shape = (1, self._shape[1], self.family.shortest, *self._shape[3:])
        times = dict(zip(parts, warm.pool.call(parts, TimeDecoder(self.split(parts, warm), shape)), strict=True))
        speeds = shares.relative(cards, [card.matmul_flops for card in cards])
        apart = sum(seconds * speeds[worker] for worker, (_, seconds) in times.items()) / speeds[alone]
        return self._shape[0] * max(together for together, _ in times.values()), self._shape[0] * apart


class Requests:
    """One decode's requests, and their replies in order. `lags` is as in `Request.lag`."""

    def __init__(self, pool: Pool, split: Split, raw: bool, lags: dict[int, int] | None = None) -> None:
        self._pool, self._split, self._raw, self._lags = pool, split, raw, lags
        self._random_state = torch.get_rng_state()
        self._open: collections.deque[Pending[Tensor | None]] = collections.deque()

    def __len__(self) -> int:
        return len(self._open)

    def send(self, latents: Tensor, last: bool, keep: tuple[int, int] | None = None) -> None:
        common: dict[str, Any] = {"split": self._split, "raw": self._raw, "random_state": self._random_state}
        request = Decode(latents=latents, last=last, keep=keep, lags=self._lags, **common)
        self._open.append(self._pool.submit(self._split.workers, request))

    def answered(self) -> list[list[Tensor]]:
        """For each answer that has frames, their bands from top to bottom."""
        found = []
        while self._open and self._open[0].done:
            replies = self._open.popleft().replies
            found.append([band for band in map(replies.get, self._split.workers) if band is not None])
        return [bands for bands in found if bands]
