"""The doctor's checks can fail."""

import re
from types import SimpleNamespace

import pytest
import torch

from sparsp_core.errors import InputError
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.video import mp4
from tests.host.kit import devices


def test_the_video_check_fails_on_the_wrong_colour_matrix(monkeypatch):
    from sparsp_core.diagnostics import doctor

    with torch.inference_mode():
        toy = doctor._Toy(PoolSettings(devices=devices(2)))
        (line,) = toy.streaming()
        assert float(re.search(r"error (\S+)", line)[1]) < doctor._VIDEO_TOLERANCE / 2
        monkeypatch.setattr(mp4, "Colorspace", type("Wrong", (), {"ITU709": mp4.Colorspace.ITU601}))
        with pytest.raises(RuntimeError, match=r"H\.264.*relative error"):
            list(toy.streaming())


def test_the_template_check_fails_if_the_pool_loses_a_lora_or_leaves_the_model_to_comfyui(monkeypatch):
    from sparsp_core.diagnostics import doctor_full
    from sparsp_core.sampling.pooled import wrappers

    def refuse(*_):
        raise InputError("It is not known.")

    def check():
        with torch.inference_mode():
            return list(doctor_full._template(PoolSettings(devices=devices(2)), doctor_full.ON_CPUS))

    on_pool = wrappers.on_pool
    monkeypatch.setattr(wrappers, "on_pool", lambda model, *rest: on_pool(model.parent, *rest))
    with pytest.raises(RuntimeError, match=r"first run.*relative error"):
        check()
    monkeypatch.setattr(wrappers, "_models", refuse)
    with pytest.raises(RuntimeError, match=r"as it would without SparSP\. It is not known"):
        check()


def test_a_check_that_fails_in_any_way_is_reported_and_the_rest_still_run(monkeypatch, caplog):
    from sparsp_core.diagnostics import doctor

    monkeypatch.setattr(doctor, "_workers", lambda _: [][0])
    monkeypatch.setattr(doctor, "_Toy", lambda _: SimpleNamespace(against_one_process=list, streaming=lambda: ["last"]))
    report, well = doctor.examine(PoolSettings(devices=devices(1)))
    assert (well, "FAILED: list index" in report, report.endswith("last")) == (False, True, True)
    assert "IndexError" in caplog.text
