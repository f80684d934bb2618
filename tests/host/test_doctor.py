"""The doctor's checks can fail."""

import re

import pytest
import torch

from sparsp_core.pool.settings import PoolSettings
from sparsp_core.video import mp4


def test_the_video_check_fails_on_the_wrong_colour_matrix(monkeypatch):
    from sparsp_core.host import doctor

    with torch.inference_mode():
        toy = doctor._Toy(PoolSettings(devices="cpu,cpu"))
        (line,) = toy.streaming()
        assert float(re.search(r"error (\S+)", line)[1]) < doctor._VIDEO_TOLERANCE / 2
        monkeypatch.setattr(mp4, "Colorspace", type("Wrong", (), {"ITU709": mp4.Colorspace.ITU601}))
        with pytest.raises(RuntimeError, match=r"H\.264.*relative error"):
            list(toy.streaming())
