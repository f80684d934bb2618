"""Runs a job through a network that has no adapter."""

import logging

from sparsp_core.attention.cache import FeatureCache
from sparsp_core.host.model.parcel import Parcel
from sparsp_core.host.runner.stage import Stage
from sparsp_core.parallel.job import Outcome, RunJob
from sparsp_core.worker.feed import Feed
from sparsp_core.worker.link import Link
from sparsp_core.worker.out_of_memory import is_out_of_memory


class WholeStage(Stage):
    def run(self, request: RunJob, link: Link, cache: FeatureCache, feed: Feed, parcel: Parcel | None) -> Outcome:
        """A failure is told as text in the output's place. The job may have been a guess, and no peer waits for it."""
        options = request.inputs["transformer_options"] | (parcel.options if parcel else {})
        forward = self.network._forward if request.patching and request.patching.inner else self.network
        with feed.layer(0):
            try:
                return Outcome(forward(**request.inputs | {"transformer_options": options}), None)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                logging.info("The network failed on a worker.", exc_info=error)
                return Outcome(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}", None)
