"""Cards that this PyTorch cannot run."""

from types import SimpleNamespace

import pytest
import torch

from sparsp_core import disk_cache
from sparsp_core.errors import InputError
from sparsp_core.pool import devices, nvml

CUDA_12_8 = ["sm_70", "sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CARDS = [("GT 1030", (6, 1)), ("RTX 4090", (8, 9)), ("RTX 3060", (8, 6))]


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """A machine with CARDS. It gives the masks for which a process was started to ask torch."""
    library = SimpleNamespace(
        NVMLError=LookupError,
        nvmlDeviceGetCount=lambda: len(CARDS),
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda index: CARDS[index][0],
        nvmlDeviceGetUUID=lambda index: f"GPU-id{index}",
        nvmlDeviceGetP2PStatus=lambda *_: 1,
        nvmlDeviceGetCudaComputeCapability=lambda index: CARDS[index][1],
    )
    masks = []

    def ask_torch(mask):
        masks.append(mask)
        shown = map(int, (mask or "0,1,2").split(","))
        return [[number, CARDS[index][0], f"id{index}", [], CARDS[index][1]] for number, index in enumerate(shown)]

    monkeypatch.setattr(nvml, "_library", lambda: library)
    monkeypatch.setattr(devices, "_ask_torch", ask_torch)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_12_8)
    monkeypatch.setattr(disk_cache, "_folder", tmp_path)
    devices.list_cards.cache_clear()
    yield masks
    devices.list_cards.cache_clear()


def numbers(mask):
    return [card.environment()["CUDA_VISIBLE_DEVICES"] for card in devices.resolve((), mask)]


@pytest.mark.parametrize("with_nvml", [True, False])
def test_auto_leaves_out_an_old_card_and_says_why(asked, monkeypatch, with_nvml):
    if not with_nvml:
        monkeypatch.setattr(nvml, "_library", lambda: None)
    assert numbers(None) == ["1", "2"]
    (note,) = devices.left_out(None)
    assert note.startswith("cuda:0 (GT 1030) is left out, because it has compute capability 6.1, and this PyTorch")
    assert asked == ([] if with_nvml else [None])


def test_naming_it_is_an_error_that_lists_the_others(asked):
    with pytest.raises(InputError, match=r"cuda:0, which has compute capability 6\.1.*has cuda:1 \(RTX 4090\), cuda:2"):
        devices.resolve((0, 1), None)


def test_a_mask_keeps_its_numbers_and_a_remembered_listing_is_judged_by_todays_pytorch(asked, monkeypatch):
    assert numbers("2,0") == ["2"]
    assert ["hides cuda:1." in note for note in devices.left_out("2,0")] == [False, True]
    assert not devices.left_out("1,2")  # showing the old card would not help
    devices.list_cards.cache_clear()
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_60", *CUDA_12_8])
    assert numbers("2,0") == ["0", "2"]
    assert asked == ["2,0", "1,2"]


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((8, 9), ["sm_86"], True),
        ((8, 0), ["sm_86"], False),
        ((12, 0), ["sm_86", "sm_90"], False),  # a card that is too new
        ((12, 0), ["sm_90", "compute_90"], True),
        ((12, 0), ["compute_90a", "compute_100f"], False),
        ((10, 3), ["sm_100f"], True),
        ((10, 3), ["sm_100a"], False),
        ((11, 0), ["gfx1100"], True),
        ((6, 1), [], True),
        ((), CUDA_12_8, True),
    ],
)
def test_which_builds_run_on_a_card(monkeypatch, capability, built, runs):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    assert (devices._why_unsupported(devices.Device(0, capability=capability)) is None) == runs
