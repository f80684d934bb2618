import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from sparsp_core.weights.checksum import checksums


@pytest.mark.parametrize("size", [3, 4096, 9_000_000])
def test_a_byte_that_moves_changes_the_checksum(size):
    tensor = torch.zeros(size, dtype=torch.uint8)
    tensor[0] = 3
    empty, first, flipped, rolled, again = checksums([tensor[:0], tensor, tensor.flip(0), tensor.roll(1), tensor])
    assert len({empty, first, flipped, rolled}) == 4
    assert first == again


def test_many_tensors_allocate_no_more_than_one():
    def allocated(count):
        tensors = [torch.ones(1 << 20)] * count
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            checksums(tensors)
        return sum(max(0, event.self_cpu_memory_usage) for event in run.events())

    allocated(1)
    assert allocated(50) < 1.01 * allocated(1)
