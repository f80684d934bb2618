"""How many heads travel and are attended together."""

import math

# A group should have this many queries in all, or a kernel call leaves much of a card idle.
QUERIES_PER_GROUP = 32000
# It should also have this many pairs of query and key, or launching its work takes longer than doing it. They take
# an RTX 4090 about a millisecond. A dynamic pattern launches several times as much, so it needs more.
PAIRS_PER_GROUP = 3.2e8
_DYNAMIC = 2


def heads_per_group(queries: float, keys: float, density: float = 1.0, dynamic: bool = False) -> int:
    """For ranks that exchange something: smaller groups hide more of the transfer behind compute."""
    pairs = PAIRS_PER_GROUP * (_DYNAMIC if dynamic else 1) / max(1, queries * keys * density)
    return math.ceil(max(QUERIES_PER_GROUP / max(1, queries), pairs))
