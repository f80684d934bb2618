"""The Wan 2.2 I2V template through a real ComfyUI, on two emulated cards of 16 GB."""

import dataclasses

import pytest

from benchmarks import emulation, experts
from benchmarks.template_job import Template, serve
from scripts.graph import Output
from scripts.submit import submit
from tests.server import kit

JOB = Template(size=experts.QUICK, devices="cpu,cpu", steps=2)


@pytest.fixture(scope="module")
def server(comfy_base, tmp_path_factory):
    experts.write(models := tmp_path_factory.mktemp("experts"), JOB.size)
    with serve(tmp_path_factory.mktemp("emulated"), models, [emulation.Card(16)] * 2) as running:
        yield running


def sampled(server, graph, watch=None):
    outcome = submit(server, graph, watch)
    return outcome, kit.latents(server, outcome, Output(str(len(graph.nodes))))


def test_the_template_equals_stock_with_sparsp_model_and_streamed_by_our_sampler(server):
    _, expected = sampled(server, dataclasses.replace(JOB, devices=None).by_stock_samplers(server))
    assert not kit.workers_of(server)
    for graph in (JOB.by_stock_samplers(server), JOB.by_our_sampler(server)):
        outcome, latents = sampled(server, graph)
        assert (latents - expected).norm() / expected.norm() < 1e-4
        assert not outcome.report["notes"]
        assert [worker["unfetched_bytes"] for worker in outcome.report["workers"]] == [0, 0]
    assert all(worker["fetched_bytes"] for worker in outcome.report["workers"])
    (block,) = outcome.of_kind("sparsp.block")
    assert kit.frames_in(kit.path_of(server, block["file"])) == 81
