"""What the workers of the benchmarks' servers run."""

from benchmarks.slow_link import SlowLink
from sparsp_core.host.runner.service import ComfyService


class SlowService(SlowLink, ComfyService):
    pass
