"""The block queue with a made-up model and sampler, which need only torch."""

from types import SimpleNamespace

import torch

from sparsp_core.blocks import scheduler
from sparsp_core.blocks.queue import BlockQueue
from sparsp_core.blocks.sampler import ModelQuery, Sampler
from sparsp_core.planner.schedule import Schedule


class InterruptedByTestError(Exception):
    pass


def multistep(x, predict, steps):
    """It keeps a history, changes x in place, draws noise and branches on its data."""
    history = []
    for step in range(steps):
        history = [*history[-1:], predict(x, step)]
        x.add_(0.3 * (1.5 * history[-1] - 0.5 * history[0] - x))
        if history[-1].mean().item() > x.mean():
            x = x + 0.1 * torch.randn_like(x)
    return x


class Denoiser:
    """A prediction depends on the whole window, and on the feature cache, which a new run does not have."""

    def __init__(self, plan, steps, method, switch):
        self._plan, self._steps, self._method, self._switch = plan, steps, method, switch
        self._cache, self.flights = {}, []

    def sampler(self, block):
        def body(ask, stepped):
            def predict(x, step):
                wanted, unwanted = ask(ModelQuery(x, torch.ones(1), int(step >= self._switch), step, (True, True)))
                stepped(step, wanted)
                return unwanted + 2 * (wanted - unwanted)

            return self._method(torch.randn(1, 2, len(self._plan.blocks[block]), 4, 4), predict, self._steps)

        return Sampler(body, torch.Generator().manual_seed(block).get_state(), lambda *_: None)

    def settled(self, finished, latents, at):
        return finished * (1 + 0.01 * at.step if at else 1)

    def launch(self, of, x, query):
        seen = x + x.mean(2, keepdim=True) + (self._cache.pop(of.window + 1) if of.uses else 0)
        if of.keeps:
            assert of.window not in self._cache
            self._cache[of.window] = seen.mean(2, keepdim=True)
        prediction = torch.stack([torch.sin(seen + query.step), torch.cos(seen + query.expert)])
        self.flights.append(SimpleNamespace(done=False, prediction=lambda: prediction))
        return self.flights[-1]


def run(plan, journal, steps, *, stages=2, method=multistep, switch=99, stop_after=None, watch=lambda: None):
    """The latents, or None if it was stopped after that many passes, and the queue."""
    denoiser, latents = Denoiser(plan, steps, method, switch), torch.ones(1, 2, plan.blocks[-1].stop, 4, 4)
    handed, landed = [], 0

    def wait():
        nonlocal landed
        watch()
        if landed == stop_after:
            raise InterruptedByTestError
        denoiser.flights.pop(0).done = True
        landed += 1

    queue = BlockQueue(plan, Schedule(plan, stages), denoiser, journal, latents, handed.append)
    try:
        with torch.inference_mode():
            scheduler.run([[scheduler.Task(queue.running)]], wait)
    except InterruptedByTestError:
        return None, queue
    assert handed == list(range(len(plan.blocks)))
    return latents, queue
