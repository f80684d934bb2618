"""Which jobs a real ComfyUI keeps on its disk, and how they are resumed and discarded."""

import json
import shutil
import stat
import urllib.error

import pytest
from PIL import Image

from sparsp_core.cli.client import ServerError
from testkit.comfyui import ROOT
from testkit.submit import Outcome, submit
from tests.host.kit import error
from tests.server.kit import eventually, frames_in, latents, path_of, toy_job
from tests.server.test_headless import command
from tests.server.test_lifetime import at_block

SECRETS = {"auth_token_comfy_org": "hush-1", "api_key_comfy_org": "hush-2", "another_packs_key": "hush-3"}


@pytest.fixture
def journals(server):
    shutil.rmtree(root := server.base / "user" / "__sparsp" / "journals", ignore_errors=True)
    yield root
    (server.base / "gate").unlink(missing_ok=True)


def jobs(server):
    return server.request("/sparsp/jobs")


def refusal(server, action, body):
    with pytest.raises(urllib.error.HTTPError) as caught:
        server.request(f"/sparsp/jobs/{action}", body)
    return caught.value.code, json.load(caught.value)["error"]


def two_stages(server, seed, second_seed=1, **changes):
    """The first has no vae."""
    graph = toy_job(server, seconds=4, seed=seed, steps=2)
    first = graph.nodes[graph.sampler.node]["inputs"]
    second = first | {"latent_image": graph.sampler, "seed": second_seed, "denoise": 0.6, "steps": 2}
    del first["vae"]
    graph.second = graph.add("SparSPSampler", **second | changes)
    graph.saved = graph.add("SaveLatent", samples=graph.second)
    return graph


def reports(outputs):
    return [
        json.loads(output["report"][0])
        for _, output in sorted(outputs.items(), key=lambda i: int(i[0]))
        if "report" in output
    ]


def test_after_a_crash_in_the_second_sampler_the_stored_prompt_goes_on(server, journals, tmp_path):
    chain = {"context_mode": "chain", "block_latents": 1, "context_latents": 1}
    graph = two_stages(server, 2**63 + 1, steps=4)
    graph.nodes[graph.second.node]["inputs"]["blocks"] = [graph.add("SparSPBlocks", **chain).node, 0]
    Image.new("RGB", (8, 8)).save(picture := server.base / "input" / "start.png")
    graph.add("SaveImage", images=graph.add("LoadImage", image=picture.name))
    expected = latents(server, submit(server, graph), graph.saved)
    assert jobs(server) == []
    graph.nodes[graph.second.node]["inputs"] |= {"crf": 20}  # the first sampler is now in ComfyUI's cache alone
    (server.base / "gate").write_text("2")  # which holds the 40th step
    extra_data = {**SECRETS, "extra_pnginfo": {"workflow": {"id": "mine", "nodes": []}}}
    server.request("/prompt", {"prompt": graph.nodes, "extra_data": extra_data})
    assert eventually(lambda: len(list(journals.glob("*/segment-*"))) >= 2 and jobs(server)[0]["finished_blocks"] >= 8)
    assert refusal(server, "discard", jobs(server)[0])[0] == refusal(server, "resume", jobs(server)[0])[0] == 409
    server.restart()
    (server.base / "gate").unlink()

    second, first = jobs(server)
    assert (first["seed"], first["finished_blocks"], first["node"]) == (2**63 + 1, first["blocks"], graph.sampler.node)
    assert (second["workflow"], second["node"], second["seed"]) == ("mine", graph.second.node, 1)
    assert second["bytes"] == sum(path.stat().st_size for path in (journals / second["id"]).iterdir())
    assert frames_in(path_of(server, second["videos"][0])) >= 5
    for path in journals, *journals.rglob("*"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o77
        assert path.is_dir() or b"hush" not in path.read_bytes()

    picture.rename(away := tmp_path / "away.png")
    code, text = refusal(server, "resume", second)
    assert (code, "start.png" in text, server.request("/history")) == (400, True, {})
    away.rename(picture)
    assert second["id"][:8] in command("jobs", "--server", server.address, cwd=tmp_path).stdout
    done = command("jobs", "Resume", second["id"][:8].upper(), "--server", server.address, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (past,) = server.request("/history").values()
    early, late = reports(past["outputs"])
    assert (early["window_passes"], "Nothing was sampled" in early["notes"][0]) == (0, True)
    assert late["resumed_blocks"] == second["finished_blocks"] < second["blocks"]
    assert error(latents(server, Outcome(outputs=past["outputs"]), graph.saved), expected) < 1e-4
    assert frames_in(next(tmp_path.glob("output/*.mp4"))) == 65
    assert eventually(lambda: not list(journals.iterdir()))


def test_a_job_outlasts_a_later_nodes_failure_until_a_prompt_ends_well(server, journals):
    graph = toy_job(server, seconds=1, seed=41)
    saving = graph.nodes[graph.saved.node]["inputs"]
    saving["filename_prefix"] = "../outside"
    with pytest.raises(ServerError, match="SaveLatent"):
        submit(server, graph)
    assert [job["finished_blocks"] == job["blocks"] for job in jobs(server)] == [True]
    saving["filename_prefix"] = "inside"
    assert graph.sampler.node in submit(server, graph).of_kind("execution_cached")[0]["nodes"]
    assert jobs(server) == []


def test_a_finished_stage_stays_for_a_stopped_one_even_if_another_was_finished(server, journals):
    graph = two_stages(server, 42, steps=12)
    (server.base / "gate").write_text("2")

    def cancel(kind, data):
        if kind == "sparsp.status" and data["node"] == graph.second.node and data["phase"] == "sampling":
            assert eventually((server.base / "held").exists)
            server.request("/interrupt", {"prompt_id": data["prompt_id"]})

    (server.base / "held").unlink(missing_ok=True)
    with pytest.raises(ServerError, match="cancelled"):
        submit(server, graph, cancel)
    (server.base / "gate").unlink()
    submit(server, two_stages(server, 42, second_seed=2))
    assert [job["seed"] for job in jobs(server)] == [1, 42]
    submit(server, graph)
    assert jobs(server) == []


def test_jobs_with_no_video_all_stay_and_any_of_them_only_needs_decoding(server, journals):
    for seed in range(50, 56):
        submit(server, toy_job(server, seconds=1, steps=1, seed=seed, vae=None))
    assert [job["seed"] for job in jobs(server)] == [55, 54, 53, 52, 51, 50]
    assert submit(server, toy_job(server, seconds=1, steps=1, seed=50)).report["window_passes"] == 0
    graph = toy_job(server, seconds=1, steps=1, seed=51, vae=None)
    vae = graph.add("VAELoader", vae_name="sparsp_toy_vae.safetensors")
    graph.add("PreviewImage", images=graph.add("VAEDecode", samples=graph.sampler, vae=vae))
    assert submit(server, graph).report["window_passes"] == 0
    assert [job["seed"] for job in jobs(server)] == [55, 54, 53, 52]


def test_a_resume_whose_picture_was_replaced_says_why_it_starts_over(server, journals):
    graph = toy_job(server, pause=0.02, seed=43)
    Image.new("RGB", (64, 64), "red").save(picture := server.base / "input" / "replaced.png")
    made = next(node for node in graph.nodes.values() if node["class_type"] == "SparSPWanLongVideo")
    made["inputs"]["start_image"] = [graph.add("LoadImage", image=picture.name).node, 0]
    stopped = submit(server, graph, at_block(0, lambda data: server.request("/sparsp/stop", data)))
    assert not stopped.report["complete"]
    Image.new("RGB", (64, 64), "blue").save(picture)
    again = submit(server, graph, at_block(0, lambda data: server.request("/sparsp/stop", data))).report
    assert (again["resumed_blocks"], any("So this starts over" in note for note in again["notes"])) == (0, True)


@pytest.mark.parametrize("stored", [None, b"[1]", b'{"version": 99}', b'{"version": 1, "prom'])
def test_a_journal_with_no_readable_prompt_is_listed_and_can_be_discarded(server, journals, tmp_path, stored):
    folder = shutil.copytree(ROOT / "tests" / "core" / "journal_v1", journals / ("ab" * 16))
    if stored:
        (folder / "job.json").write_bytes(stored)
    (job,) = jobs(server)
    assert (job["id"], job["finished_blocks"], job["seed"], job["has_prompt"]) == (folder.name, 1, None, False)
    assert "same seed" in refusal(server, "resume", job)[1]
    for body, code in ({"id": ".."}, 404), ({"id": ""}, 404), ({"id": 5}, 400), ([], 400):
        assert refusal(server, "discard", body)[0] == code
    assert command("jobs", "discard", "abab", "--server", server.address, cwd=tmp_path).returncode == 0
    assert (jobs(server), journals.is_dir()) == ([], True)


def test_a_stored_prompt_of_version_1_resumes(server, journals):
    (folder := journals / ("cd" * 16)).mkdir(parents=True)
    shutil.copy(ROOT / "tests" / "server" / "job_v1.json", folder / "job.json")
    assert [(job["seed"], job["blocks"]) for job in jobs(server)] == [(60, 1)]
    prompt_id = server.request("/sparsp/jobs/resume", {"id": folder.name})["prompt_id"]
    assert eventually(lambda: server.request(f"/history/{prompt_id}"))
    assert reports(server.request(f"/history/{prompt_id}")[prompt_id]["outputs"])[0]["final_frames"] == 17
