"""CUDA cards made of RAM, on which the pack's and ComfyUI's real `cuda` branches run.

A tensor has the device cuda:0 and the CUDA dispatch key, and every kernel runs at once on the CPU. The card keeps a
real one's rules, and logs a fault for a mixed device, a read of unwritten memory, a missing wait or a missing
`record_stream`, also where the numbers come out right.

    machine     the cards and their counters, in a file that all processes map. Tests and benchmarks use only this
    runtime     `install`, which puts the rest into torch, with imitations of NVML and NCCL
    process     this process on the machine: its cards, its counters and its log of faults
    pinning     pinned RAM
    streams     streams and events, as vector clocks
    memory      allocations, and the checks of each access
    failures    running out of memory on purpose
    kernels     torch's operators, and copies
    arithmetic  the operators in which a card differs from a CPU

It cannot show speed, the real allocator, Triton, compiled comfy-kitchen, dynamic VRAM or Windows' driver.
"""
