"""SparSP Export in a real server."""

import re
import zlib

import av

from testkit.submit import submit
from tests.server import kit


def test_an_export_goes_on_after_comfyui_is_killed_and_equals_an_undisturbed_one(host, tmp_path):
    def export(prefix):
        graph = kit.new_graph(server)
        graph.add(
            "SparSPExport",
            samples=graph.add("SparSPLoadTake", take=take),
            vae=graph.add("VAELoader", vae_name="sparsp_toy_vae.safetensors"),
            pool=graph.add("SparSPPool", devices="cpu,cpu"),
            format="ffv1",
            scale=4,
            filename_prefix=f"{prefix}/clip",
        )
        return graph

    def frames(outcome):
        ((file,),) = (output["sparsp_files"] for output in outcome.outputs.values())
        with av.open(str(kit.path_of(server, file))) as video:
            return [zlib.crc32(frame.to_ndarray(format="rgb24")) for frame in video.decode(video=0)]

    def segments():
        return sorted((tmp_path / "output" / "killed").glob("*/*.mkv"))

    with kit.start(host, tmp_path, forked=True) as server:
        (saved,) = submit(server, kit.toy_job(server, seconds=30, steps=1)).report["takes"]
        take = f"{saved['subfolder']}/{saved['filename']}"
        server.request("/prompt", {"prompt": export("killed").nodes})
        assert kit.eventually(segments)
        server.restart()
        assert 0 < (left := len(segments())) < 6
        resumed = submit(server, export("killed"))
        texts = (re.match(r"Exporting frame (\d+)", status["text"]) for status in resumed.of_kind("sparsp.status"))
        assert min(int(text[1]) for text in texts if text) == 96 * left + 1
        assert len(list((tmp_path / "output" / "killed").iterdir())) == 1
        assert len(made := frames(resumed)) == 481
        assert made == frames(submit(server, export("undisturbed")))
