"""DualParal's settings: as the user gives them, and with every automatic value filled in."""

from dataclasses import dataclass

from sparsp_core.errors import InputError

MODES = ("auto", "blend", "paper", "matched", "chain")
NOISE_MODES = ("coordinated", "independent")
ANCHORS = ("auto", "on", "off")


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """Block settings with every automatic value filled in."""

    context_mode: str
    block_latents: int
    context_latents: int
    lookahead_latents: int
    noise_mode: str
    lead_in: bool
    anchor: bool


@dataclass(frozen=True, kw_only=True)
class BlockSettings:
    """Block settings as the user gives them. A size of -1 is chosen to suit the model and the other settings."""

    context_mode: str = "auto"
    block_latents: int = -1
    context_latents: int = -1
    lookahead_latents: int = -1
    noise_mode: str = "coordinated"
    lead_in: bool = True
    anchor: str = "auto"
    hold_colour: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.hold_colour <= 1:
            raise InputError(f"hold_colour is {self.hold_colour}. Set it between 0 and 1.")
        for name, options in (("context_mode", MODES), ("noise_mode", NOISE_MODES), ("anchor", ANCHORS)):
            if getattr(self, name) not in options:
                raise InputError(f"{name} is {getattr(self, name)!r}. Choose one of: {', '.join(options)}.")
        block, context, lookahead = self.block_latents, self.context_latents, self.lookahead_latents
        for name in ("block_latents", "context_latents", "lookahead_latents"):
            if getattr(self, name) < -1:
                raise InputError(
                    f"{name} is {getattr(self, name)}. Set it to a size, or to -1 for the model's default."
                )
        if block == 0:
            raise InputError("block_latents is 0. Set it to 1 or more, or to -1 for the model's default.")
        for name, value in (("context_latents", context), ("lookahead_latents", lookahead)):
            if 0 < block < value:
                raise InputError(
                    f"{name} is {value}, longer than block_latents ({block}). Set it to {block} or less, or to -1."
                )
        if lookahead > 0 and self.context_mode in ("blend", "chain"):
            raise InputError(
                f"lookahead_latents is {lookahead}, but context_mode {self.context_mode} has no feature cache. "
                "Set it to -1, or use paper or matched."
            )

    def resolve(self, *, latents: int, trained: int, from_image: bool, can_cache: bool) -> Blocks:
        """Fills in values for a clip of `latents`. Automatic sizes keep every window within the `trained` length."""
        if self.lookahead_latents > 0 and not can_cache:
            raise InputError(
                f"lookahead_latents is {self.lookahead_latents}, but this model has no feature cache. Set it to -1."
            )
        mode = self.context_mode
        if mode == "auto":
            mode = "matched" if self.lookahead_latents > 0 else "blend"
        # In chain, an anchor is a layout that only some LoRAs were trained on.
        anchor = from_image and mode != "chain" if self.anchor == "auto" else self.anchor == "on"
        lead_in = self.lead_in and mode == "blend" and not anchor
        block, context, lookahead = self.block_latents, self.context_latents, self.lookahead_latents
        room = trained - (anchor or lead_in) - max(lookahead, 0)
        if block < 0 and context < 0 and latents <= trained:
            block, context = trained, 0
        if context < 0:
            usual = {"blend": round(0.35 * room), "chain": 1 if anchor else round(0.2 * room)}
            context = max(1, usual.get(mode, round(0.38 * room)))
            if block > 0:
                context = min(context, block, room - block if block < room else block)
        if block < 0:
            usual_block = min(round(0.38 * trained), room - context) if mode == "paper" else room - context
            block = max(usual_block, context, lookahead, 1)
        if lookahead < 0:
            lookahead = max(0, min(context, room - block - context)) if mode == "paper" and can_cache else 0
        return Blocks(
            context_mode=mode,
            block_latents=block,
            context_latents=context,
            lookahead_latents=lookahead,
            noise_mode=self.noise_mode,
            lead_in=lead_in,
            anchor=anchor,
        )
