from comfy_api.latest import io

from sparsp_core import toy

from .sockets import CATEGORY


class SparSPToyPrompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPToyPrompt",
            display_name="SparSP Toy Prompt",
            category=CATEGORY,
            description="The prompt for the toy model that comes with the pack, in place of a text encoder.",
            inputs=[
                io.Combo.Input("colour", [*toy.COLOURS, toy.ANY], default="red", tooltip="The shape's colour."),
                io.Combo.Input("shape", [*toy.SHAPES, toy.ANY], default="circle", tooltip="What moves."),
                io.Combo.Input("direction", [*toy.DIRECTIONS, toy.ANY], default="right", tooltip="Where it goes."),
            ],
            outputs=[io.Conditioning.Output(display_name="positive"), io.Conditioning.Output(display_name="negative")],
        )

    @classmethod
    def execute(cls, colour: str, shape: str, direction: str) -> io.NodeOutput:
        return io.NodeOutput([[toy.embed(colour, shape, direction), {}]], [[toy.embed(toy.ANY, toy.ANY, toy.ANY), {}]])
