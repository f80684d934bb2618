"""The switch: a stock workflow runs on the pool when its prompt asks for that, and stays stock."""

import json

import av
import pytest
import torch

from sparsp_core.cli.client import ServerError
from sparsp_core.cli.main import main
from sparsp_core.ui import switch
from testkit.submit import submit
from tests.server.kit import new_graph, path_of, toy_job

ON = {"auto": True, "pool": {"devices": "cpu,cpu"}}


def stock_job(server, seed, decoder="VAEDecode", length=9, **tiles):
    graph = new_graph(server)
    graph.loader = model = graph.add("UNETLoader", unet_name="sparsp_toy_wan.safetensors")
    vae, prompt = graph.add("VAELoader", vae_name="sparsp_toy_vae.safetensors"), graph.add("SparSPToyPrompt")
    empty = graph.add("EmptyHunyuanLatentVideo", width=128, height=128, length=length)
    given = {"positive": prompt, "negative": prompt[1], "latent_image": empty, "steps": 2, "cfg": 2.0, "seed": seed}
    graph.sampler = graph.add("KSampler", model=model, **given)
    graph.decoder = frames = graph.add(decoder, samples=graph.sampler, vae=vae, **tiles)
    graph.saver = graph.add("SaveVideo", video=graph.add("CreateVideo", images=frames))
    graph.add("TestSaveTensor", value=graph.sampler, name="latents.pt")
    graph.add("TestSaveTensor", value=frames, name="frames.pt")
    return graph


def results(server):
    return [torch.load(server.base / "output" / name) for name in ("latents.pt", "frames.pt")]


@pytest.mark.parametrize(
    ("decoder", "tiles"), [("VAEDecode", {}), ("VAEDecodeTiled", {"tile_size": 64, "overlap": 32})]
)
def test_an_unchanged_workflow_runs_on_the_pool_and_gives_stocks_result(server, decoder, tiles):
    graph = stock_job(server, len(decoder), decoder, **tiles)
    assert not submit(server, graph).of_kind("sparsp.status")
    stock, outcome = results(server), submit(server, graph, switch=ON)
    for ours, theirs, most in zip(results(server), stock, (1e-4, 1e-3), strict=True):  # a VAE magnifies the rounding
        torch.testing.assert_close(ours, theirs, atol=most, rtol=0)
    statuses = {status["node"]: status for status in outcome.of_kind("sparsp.status")}
    assert [len(statuses[each.node]["workers"]) for each in (graph.sampler, graph.decoder)] == [2, 2]
    assert 0 < statuses[graph.sampler.node]["report"]["estimated_gain"] <= 2
    assert graph.loader.node in outcome.of_kind("execution_cached")[0]["nodes"]
    with av.open(str(path_of(server, outcome.outputs[graph.saver.node]["images"][0]))) as video:
        saved = json.loads(video.metadata["prompt"])
    assert {key: node["inputs"] for key, node in saved.items()} == {k: n["inputs"] for k, n in graph.nodes.items()}


def test_a_picture_starts_no_workers(server):
    assert not submit(server, stock_job(server, 3, length=1), switch=ON).of_kind("sparsp.status")


@pytest.mark.parametrize(
    ("pool", "message"),
    [({"stages": "many"}, "stages is 'many'"), ({"cards": 2}, "no setting 'cards'"), ({"exchange": "x"}, "exchange")],
)
def test_a_wrong_setting_is_refused_and_not_run_as_stock(server, pool, message):
    with pytest.raises(ServerError, match=message):
        submit(server, stock_job(server, 4), switch={"auto": True, "pool": pool})


def test_the_packs_own_nodes_stay_and_get_the_settings_only_if_they_have_no_pool(server):
    one = {"auto": True, "pool": {"devices": "cpu"}}
    assert len(submit(server, toy_job(server, 1, seed=5), switch=one).report["workers"]) == 2
    assert len(submit(server, toy_job(server, 1, seed=6, pool=None), switch=ON).report["workers"]) == 2


def test_rewriting_twice_changes_nothing(server):
    graph = stock_job(server, 0)
    classes = {kind: type(kind, (), {"RETURN_TYPES": info["output"]}) for kind, info in graph.info.items()}
    once = dict(switch.rewritten(graph.nodes, {}, classes))
    assert len(once) == len(graph.nodes) + 3
    assert switch.rewritten(once, {}, classes) == once


def test_run_auto(server, tmp_path, capsys):
    (tmp_path / "stock.json").write_text(json.dumps(stock_job(server, 7).nodes))
    where = ["--server", server.address, "--output", str(tmp_path)]
    assert main(["run", str(tmp_path / "stock.json"), "--auto", "--pool", "devices=cpu,cpu", *where]) == 0
    assert "workers" in capsys.readouterr().err
    assert len(list(tmp_path.glob("*.mp4"))) == 1
