"""How layers share pages, so that one budget serves every kind of layer.

A *page* is one index into all of the pool's arenas at once. A *block* is PAGE_TOKENS tokens of all
the layers of one kind, and takes as many pages as the kind has *lanes*. With 4 sliding and 2
global layers there are 2 arenas:

                                  arena 0      arena 1
    sliding block   lane 0, page 7    layer 0      layer 1
                    lane 1, page 2    layer 3      layer 4
    global block    lane 0, page 5    layer 2      layer 5

Where one kind's records are at most half the size of another's, several of its layers lie side by
side in one arena's page.
"""

import math
from typing import NamedTuple

from ..layout import Layout
from ..plan import PAGE_TOKENS


class Place(NamedTuple):
    arena: int
    lane: int
    first_strip: int


class Geometry:
    def __init__(self, layout: Layout) -> None:
        kinds = layout.kinds
        unit = math.lcm(*(spec.format.record_bytes for spec in kinds))
        self.token_bytes = -(-max(spec.token_bytes for spec in kinds) // unit) * unit
        """The bytes per token in one arena's page."""
        self.strips_per_page = [self.token_bytes // spec.format.record_bytes for spec in kinds]
        abreast = [self.token_bytes // spec.token_bytes for spec in kinds]
        shares = [-(-layout.kind_of.count(kind) // n) for kind, n in enumerate(abreast)]
        self.n_arenas = math.gcd(*shares)
        self.lanes = [share // self.n_arenas for share in shares]
        self.page_bytes = self.n_arenas * PAGE_TOKENS * self.token_bytes

        self.places: list[Place] = []
        seen = [0] * len(kinds)
        for kind in layout.kind_of:
            share, beside = divmod(seen[kind], abreast[kind])
            lane, arena = divmod(share, self.n_arenas)
            self.places.append(Place(arena, lane, beside * kinds[kind].heads))
            seen[kind] += 1


def n_blocks(n_tokens: int) -> int:
    return -(-n_tokens // PAGE_TOKENS)
