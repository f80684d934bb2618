"""What it costs that the weights do not fit: the template on one simulated card, against one that holds both experts.

A link is given as the share of one pass's time that it takes to upload one whole expert.
"""

import dataclasses
import functools
import itertools
import tempfile
from pathlib import Path

from benchmarks.common import Results, interleaved, speed_up
from testkit import comfyui, experts, in_process
from testkit.submit import submit
from testkit.template_job import Template, scale_down, serve
from tests.simulated_card.machine import Machine

# An RTX 4090 takes 10.2 s for a pass, and 14.3 GB arrive in 0.57 s over sixteen lanes or 2.2 s over four.
_CARDS = {"x16": (15.5, 0.056), "x4": (15.5, 0.21), "x4, 8 GB": (8, 0.21), "a link slower than the compute": (15.5, 2)}


def main() -> None:
    job, seeds, results = Template(size=experts.SCALED, devices="0"), itertools.count(), Results("streaming")
    with tempfile.TemporaryDirectory() as scratch:
        in_process.start(Path(scratch, "maker"))
        size = experts.write(models := comfyui.cache() / f"experts-{job.size.heads}", job.size)
        with serve(Path(scratch), models, simulated := Machine(Path(scratch, "cards")).fit("4090")) as server:
            (card,), held = simulated.cards, {}

            def run(gigabytes: float, upload_rate: float) -> float:
                """The card changes between runs, so each also uploads whatever is to stay on it anew."""
                scale_down(card, gigabytes)
                card.upload_rate = upload_rate
                graph = dataclasses.replace(job, seed=next(seeds)).by_our_sampler(server, streaming=False)
                report = submit(server, graph).report
                held[gigabytes] = report["workers"][0]["weight_bytes"] / size
                return report["sampling_seconds"]

            run(*(roomy := (80, 0)))
            one_pass = run(*roomy) / job.steps
            cards = {name: (gigabytes, size / (share * one_pass)) for name, (gigabytes, share) in _CARDS.items()}
            runs = {name: functools.partial(run, *each) for name, each in {"resident": roomy, **cards}.items()}
            seconds = interleaved(runs, 5)
    for name, (gigabytes, _) in cards.items():
        over_resident = speed_up(seconds[name], seconds["resident"])
        results.add(name, experts_held=round(held[gigabytes], 2), over_resident=over_resident)


if __name__ == "__main__":
    main()
