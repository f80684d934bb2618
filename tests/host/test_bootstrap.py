"""What the workers take over from the way that ComfyUI was started."""

import pytest
import torch

from tests.host.kit import node


@pytest.mark.parametrize(
    ("system", "flag", "in_parent", "mask"),
    [
        ("Windows", None, False, None),
        ("Windows", None, True, "0"),
        ("Windows", 0, False, "0"),
        ("Linux", None, False, "0"),
    ],
)
def test_windows_default_of_one_card_is_told_from_a_users_mask(monkeypatch, system, flag, in_parent, mask):
    import comfy.cli_args

    from sparsp_core.host import bootstrap

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(comfy.cli_args.args, "cuda_device", flag)
    monkeypatch.setattr(bootstrap.platform, "system", lambda: system)
    monkeypatch.setattr(
        bootstrap.psutil.Process, "environ", lambda _: {"CUDA_VISIBLE_DEVICES": "0"} if in_parent else {}
    )
    assert bootstrap.user_mask() == mask


@pytest.mark.parametrize(("mask", "listed", "noted"), [("0", "auto", True), ("0,1", "auto", False), ("0", "0", False)])
def test_cards_that_a_mask_hides_from_auto_are_noted(monkeypatch, mask, listed, noted):
    from sparsp_core.host.engine import pools

    cards = [pools.Device(index, "RTX", f"id{index}") for index in (0, 1)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    monkeypatch.setattr(pools.devices, "list_cards", lambda mask: cards[: 1 if mask == "0" else 2])
    monkeypatch.setattr(pools.memory, "get_torch_device", lambda: torch.device("cuda"))
    assert ["hides cuda:1" in note for note in pools.hidden_cards(node("SparSPPool", devices=listed))] == [True] * noted
