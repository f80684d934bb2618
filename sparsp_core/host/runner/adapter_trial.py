"""The trial of an adapter on a model, or a ComfyUI, that it was not written for.

An adapter takes it that the forward hands the same arguments to every layer, does nothing between them, and that a
layer brings tokens together only in self-attention. All three are validated as for a patch.
"""

import logging

from sparsp_core.attention.cache import FeatureCache
from sparsp_core.host.model.parcel import Parcel
from sparsp_core.host.runner.requests import TryPatches
from sparsp_core.host.runner.stage import Stage
from sparsp_core.parallel.job import Outcome, Patching, Problem, RunJob
from sparsp_core.patches.validate_forward import way_through_layers
from sparsp_core.patches.validate_layers import LayerValidation
from sparsp_core.worker.feed import Feed
from sparsp_core.worker.link import Link
from sparsp_core.worker.out_of_memory import is_out_of_memory

_LAYERS = 2  # of each stage; the second has the first side layer


class TriedStage(Stage):
    def run(self, request: RunJob, link: Link, cache: FeatureCache, feed: Feed, parcel: Parcel | None) -> Outcome:
        if request.trial:
            return Outcome(self._problems(request, link, feed), None)
        return super().run(request, link, cache, feed, parcel)

    def _problems(self, job: RunJob, link: Link, feed: Feed) -> list[Problem]:
        """A forward that fails may only have had bad inputs, so that is a kind apart."""
        patching, grid, layers = job.patching or Patching({}), job.job.spread.grid, list(self.own[:_LAYERS])
        request = TryPatches(model=job.job.model, patching=patching, joint=job.inputs, grid=grid, layers=layers)
        try:
            problem = way_through_layers(self, job.inputs, None, patching.inner)
            return [problem] if problem else LayerValidation(self, None, request, link, feed).run()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            logging.warning("The adapter failed its trial.", exc_info=error)
            return [Problem("failed", f"failed with SparSP's adapter ({type(error).__name__})")]
