from typing import Any

from comfy_api.latest import io

from sparsp_core import comfy_compat, limits
from sparsp_core.planner import planner
from sparsp_core.pool.settings import EXCHANGES, LINK_PRECISIONS, TRANSPORTS, PoolSettings

from .sockets import CATEGORY, Pool


class SparSPPool(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPPool",
            display_name="SparSP Pool",
            category=CATEGORY,
            description=(
                "Chooses the devices and how they share the work. With link_precision on exact, these settings "
                "change the speed, and the video only by rounding."
            ),
            inputs=[
                io.String.Input(
                    "devices",
                    default="auto",
                    tooltip=(
                        "auto, or one worker for each entry: 0,1,3 (as nvidia-smi numbers them) or cpu,cpu. "
                        "name:0 is the first device of a machine that SPARSP_MACHINES lists."
                    ),
                ),
                io.Int.Input(
                    "stages",
                    default=0,
                    min=0,
                    max=limits.WORKERS,
                    tooltip=(
                        "How many groups the devices form, each holding some of the model's layers. "
                        "0 lets the planner choose the fastest."
                    ),
                ),
                io.Combo.Input(
                    "exchange",
                    list(EXCHANGES),
                    default="auto",
                    tooltip=(
                        "How devices that work on the same layers share attention: routed divides the tokens, and "
                        "ulysses the heads. auto takes the faster."
                    ),
                ),
                io.Combo.Input(
                    "transport",
                    list(TRANSPORTS),
                    default="auto",
                    tooltip=(
                        "How data moves between devices. shared goes through RAM and works everywhere. distributed "
                        "uses NCCL, which Windows lacks. auto takes the faster one that passes its test. "
                        "Between machines, shared sends tensors inside TLS, and the others sealed over gloo."
                    ),
                ),
                io.Float.Input(
                    "idle_minutes",
                    default=10,
                    min=0,
                    max=limits.IDLE_MINUTES,
                    step=1,
                    tooltip="How long idle workers stay ready for the next run. 0 ends them after each run.",
                ),
                io.Boolean.Input(
                    "trace",
                    default=False,
                    optional=True,
                    tooltip="Write each worker's timeline to output/sparsp_traces, for Perfetto.",
                ),
                io.Combo.Input(
                    "link_precision",
                    list(LINK_PRECISIONS),
                    default="exact",
                    optional=True,
                    tooltip=(
                        "int8 about halves the data that moves between devices, which helps with four or more cards "
                        "or slow slots. It is the one setting here that changes the video: slightly, and differently "
                        "for each number of devices."
                    ),
                ),
            ],
            outputs=[Pool.Output(tooltip="For a SparSP sampler or SparSP Model.")],
        )

    @classmethod
    def execute(cls, **widgets: Any) -> io.NodeOutput:
        settings = PoolSettings(**widgets)
        comfy_compat.require()
        from sparsp_core.engine import pools

        # The samplers check this too, but ComfyUI outlines the node that raises, and this is the one to change.
        workers = len(pools.find_all(settings)[0])
        planner.check_stages(
            settings.stages, workers, layers=settings.stages, may_drop_cards=settings.constraints.may_drop_cards
        )
        return io.NodeOutput(settings)
