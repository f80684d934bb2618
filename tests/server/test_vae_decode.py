"""SparSP VAE Decode after SparSP Model, on a real server and through the command line's client."""

import json

import numpy as np
from PIL import Image

from sparsp_core.cli.main import main
from tests.server.kit import new_graph


def test_it_decodes_on_the_samplers_workers_and_saves_stocks_pictures(server, tmp_path, capsys):
    graph = new_graph(server)
    model = graph.add("UNETLoader", unet_name="sparsp_toy_wan.safetensors")
    model = graph.add("SparSPModel", model=model, pool=graph.add("SparSPPool", devices="cpu,cpu"))
    vae, prompt = graph.add("VAELoader", vae_name="sparsp_toy_vae.safetensors"), graph.add("SparSPToyPrompt")
    empty = graph.add("EmptyHunyuanLatentVideo", width=64, height=64, length=9)
    samples = graph.add("KSampler", model=model, positive=prompt, negative=prompt[1], latent_image=empty, steps=2)
    for name in ("SparSPVAEDecode", "VAEDecode"):
        graph.add("SaveImage", images=graph.add(name, samples=samples, vae=vae), filename_prefix=name)
    (tmp_path / "w.json").write_text(json.dumps(graph.nodes))
    assert main(["run", str(tmp_path / "w.json"), "--server", server.address, "--output", str(tmp_path)]) == 0
    ours, stock = (
        np.array([Image.open(path) for path in sorted(tmp_path.glob(f"{name}_*.png"))], dtype=int)
        for name in ("SparSPVAEDecode", "VAEDecode")
    )
    assert ours.shape == stock.shape == (9, 64, 64, 3)
    assert np.abs(ours - stock).max() <= 1 < stock.std()
    assert "Decoding on 2 of 2 workers" in capsys.readouterr().err
