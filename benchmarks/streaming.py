"""What it costs that the weights do not fit: the template on one emulated card, against one that holds both experts.

A link is given as the share of one pass's time that it takes to upload one whole expert.
"""

import dataclasses
import functools
import itertools
import tempfile
from pathlib import Path

from benchmarks import emulation, experts
from benchmarks.common import Results, interleaved, speed_up
from benchmarks.template_job import Template, serve
from scripts import comfyui, in_process
from scripts.submit import submit

# An RTX 4090 takes 10.2 s for a pass, and 14.3 GB arrive in 0.57 s over sixteen lanes or 2.2 s over four.
_CARDS = {"x16": (15.5, 0.056), "x4": (15.5, 0.21), "x4, 8 GB": (8, 0.21), "a link slower than the compute": (15.5, 2)}


def main() -> None:
    job, seeds, results = Template(size=experts.SCALED, devices="cpu"), itertools.count(), Results("streaming")
    with tempfile.TemporaryDirectory() as scratch:
        in_process.start(Path(scratch, "maker"))
        size = experts.write(models := comfyui.cache() / f"experts-{job.size.heads}", job.size)
        with serve(Path(scratch), models, [roomy := emulation.Card(80)]) as server:
            held = {}

            def run(card: emulation.Card) -> float:
                """The card changes between runs, so each also uploads whatever is to stay on it anew."""
                emulation.describe(server.base / "cards.json", [card])
                graph = dataclasses.replace(job, seed=next(seeds)).by_our_sampler(server, streaming=False)
                report = submit(server, graph).report
                held[card] = report["workers"][0]["weight_bytes"] / size
                return report["sampling_seconds"]

            run(roomy)
            one_pass = run(roomy) / job.steps
            cards = {name: emulation.Card(gb, size / (share * one_pass)) for name, (gb, share) in _CARDS.items()}
            runs = {name: functools.partial(run, card) for name, card in {"resident": roomy, **cards}.items()}
            seconds = interleaved(runs, 5)
    for name, card in cards.items():
        results.add(name, experts_held=round(held[card], 2), over_resident=speed_up(seconds[name], seconds["resident"]))


if __name__ == "__main__":
    main()
