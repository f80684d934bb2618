"""The cost model beside the figures that other projects have published for several GPUs. Nothing is measured here.

Each row models that project's own exchange on its hardware. A card's speed comes from the same source's run on one.
"""

import dataclasses
from dataclasses import dataclass

from benchmarks.common import Results
from sparsp_core.attention.patterns import Sol
from sparsp_core.attention.tiles import Grid
from sparsp_core.planner import cost
from sparsp_core.planner.profiles import CARDS, MODELS
from sparsp_core.planner.windows import whole_clip
from sparsp_core.planner.work import Card, Network, Sparsity, Work

_H3_EXACT = 0.053  # of 75,794 tokens, 3,218 are not video and are exact keys, and 810 are sound and exact queries
_H3_HIDDEN = 5376  # narrower than its attention


@dataclass(frozen=True)
class Rig:
    network: Network
    card: Card
    link: float  # bytes a second, in each direction

    def compute(self, tokens: int, ranks: int = 1, sol: bool = False) -> float:
        """Seconds for a model call on a free link."""
        density = Sol(1.3).density(Grid(1, 1, 1)) + _H3_EXACT
        sparsity = Sparsity(density=density, traffic=lambda _: 1, dense_calls=0, dense_layers=0)
        work = Work(network=self.network, plan=whole_clip(1), area=tokens, model_calls=(1,), sparsity=sparsity)
        cards = [dataclasses.replace(self.card, link_bytes=1e18)] * ranks
        return len(self.network.layer_bytes) * cost.layer_seconds(
            work, cards, [1] * ranks, "ulysses", tokens, tokens, sol
        )

    def calibrated(self, tokens: int, seconds: float) -> "Rig":
        """The rig with a card that takes so long for one model call."""
        gain = self.compute(tokens) / seconds
        rates = {
            name: gain * getattr(self.card, name) for name in ("matmul_flops", "attention_flops", "elementwise_bytes")
        }
        return dataclasses.replace(self, card=dataclasses.replace(self.card, **rates))

    def _moving(self, values_of_each_token: float, tokens: int) -> float:
        return len(self.network.layer_bytes) * 2 * values_of_each_token * tokens / self.link

    def ulysses(self, tokens: int, ranks: int) -> float:
        """Q, K, V and the result go all to all, and the cards wait for each."""
        return self.compute(tokens, ranks) + self._moving(4 * self.network.width * (ranks - 1) / ranks**2, tokens)

    def gathered(self, tokens: int, ranks: int, passes: float, sol: bool = False) -> float:
        """Each card gets all hidden states and projects its own heads. It waits for so many `passes` over the link."""
        values = (_H3_HIDDEN + self.network.width / ranks) * (ranks - 1) / ranks
        return self.compute(tokens, ranks, sol) + passes * self._moving(values, tokens)


def rows() -> dict[str, tuple[float, float]]:
    """The published and the predicted figure of each row."""
    h3, clip, long, short = MODELS["h3"].network, 32760, 75794, 39975
    lightx2v = Rig(MODELS["wan-14b"].network, CARDS["4090"], CARDS["4090"].link_bytes)
    in_fp8 = dataclasses.replace(
        lightx2v, card=dataclasses.replace(card := lightx2v.card, matmul_flops=2 * card.matmul_flops)
    )
    two = Rig(h3, CARDS["5060ti"], 6.5e9).calibrated(long, 86.7)
    three = Rig(h3, CARDS["5060ti"], 13e9).calibrated(long, 65.0)  # its slots are not stated; taken as PCIe 4 x8
    tokens = 37 * 390 + 1000  # 124 frames at 832x480, which its seven VAE chunks imply
    buqi = Rig(h3, CARDS["4090"], 32.2e9).calibrated(tokens, 78.3 / 20)
    pair, four = (Rig(h3, CARDS["3090"], link) for link in (56e9, 11e9))  # NVLink joins two; the clip is not stated
    # Through RAM, a copy goes down and then up. In chunks, the two overlap and are 1.41 times as fast.
    chunked = 2 / 1.41
    return {
        "LightX2V, one card, guided, s": (20.26, 2 * lightx2v.compute(clip)),
        "LightX2V, eight cards, s": (3.13, lightx2v.ulysses(clip, 8)),
        "LightX2V, eight cards, guided, as two groups of four, s": (4.75, lightx2v.ulysses(clip, 4)),
        "LightX2V, eight cards, fp8, s": (2.35, in_fp8.ulysses(clip, 8)),
        "MultiStream, two cards, s": (49.3, two.gathered(long, 2, chunked)),
        "MultiStream, two cards, Sol, s": (29.3, two.gathered(long, 2, chunked, sol=True)),
        "MultiStream, two cards, 39,975 tokens, s": (21.2, two.gathered(short, 2, 2)),
        "MultiStream, two cards, 39,975 tokens, Sol, s": (14.9, two.gathered(short, 2, 2, sol=True)),
        "MultiStream, three cards, s": (25.1, three.gathered(long, 3, chunked)),
        "MultiStream, three cards, Sol, s": (15.1, three.gathered(long, 3, chunked, sol=True)),
        "buqi, two cards, speed-up": (1.91, buqi.compute(tokens) / buqi.gathered(tokens, 2, 1 / 4)),
        "raylight, two cards, speed-up": (1.8, pair.compute(tokens) / pair.ulysses(tokens, 2)),
        "raylight, four cards, speed-up": (3.0, four.compute(tokens) / four.ulysses(tokens, 4)),
    }


if __name__ == "__main__":
    results = Results("peers")
    for name, (published, predicted) in rows().items():
        results.add(name, published=published, predicted=round(predicted, 2), ratio=round(predicted / published, 2))
