"""What the workers take over from the way that ComfyUI was started."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from sparsp_core import bootstrap
from tests.host.kit import node


def process(arguments, mask, parent=None):
    environment = {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}
    return SimpleNamespace(cmdline=lambda: ["x.exe", arguments], environ=lambda: environment, parent=lambda: parent)


@pytest.fixture
def started(monkeypatch):
    """Play a ComfyUI that has this mask and this parent process."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(bootstrap.platform, "system", lambda: "Windows")

    def start(mask, parent):
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
        own = SimpleNamespace(Process=lambda: process("main.py", mask, parent), Error=psutil.Error)
        monkeypatch.setattr(bootstrap, "psutil", own)
        bootstrap.remember_user_mask()
        return bootstrap.user_mask()

    return start


@pytest.mark.parametrize("users", [None, "0", "1"])
@pytest.mark.parametrize("launcher", [False, True])
def test_windows_default_of_one_card_is_told_from_a_users_mask_after_a_restart_too(started, users, launcher):
    shell, mask = process("run.bat", users), users or "0"
    assert started(mask, process("main.py", users, shell) if launcher else shell) == users
    assert started(mask, process("main.py", mask) if launcher else None) == users


@pytest.mark.parametrize(("mask", "users"), [("0", None), ("1,2", "1,2")])
def test_the_restart_that_first_loads_the_pack_finds_every_card(started, mask, users):
    assert started(mask, None) == users


def test_a_mask_from_a_flag_or_on_linux_is_the_users(started, monkeypatch):
    import comfy.cli_args

    with monkeypatch.context() as patch:
        patch.setattr(bootstrap.platform, "system", lambda: "Linux")
        assert started("0", None) == "0"
    monkeypatch.setattr(comfy.cli_args.args, "cuda_device", 0)
    assert started("0", None) == "0"


def test_a_plain_string_among_the_fast_features_means_to_workers_what_it_means_to_comfyui(monkeypatch):
    from comfy.cli_args import PerformanceFeature, args

    monkeypatch.setattr(args, "fast", {"cublas_ops", PerformanceFeature.Fp16Accumulation})
    assert PerformanceFeature.CublasOps not in args.fast
    assert bootstrap.server_setup()[1]["fast"] == ["fp16_accumulation"]


@pytest.mark.parametrize(("mask", "listed", "noted"), [("0", "auto", True), ("0,1", "auto", False), ("0", "0", False)])
def test_cards_that_a_mask_hides_from_auto_are_noted(monkeypatch, mask, listed, noted):
    from sparsp_core.engine import pools

    cards = [pools.Device(index, "RTX", f"id{index}") for index in (0, 1)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    monkeypatch.setattr(pools.devices, "list_cards", lambda mask: cards[: 1 if mask == "0" else 2])
    monkeypatch.setattr(pools.memory, "get_torch_device", lambda: torch.device("cuda"))
    assert ["hides cuda:1" in note for note in pools.hidden_cards(node("SparSPPool", devices=listed))] == [True] * noted
