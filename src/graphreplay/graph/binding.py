"""Pointing an executable at another buffer."""

from collections.abc import Sequence

from graphreplay.graph.clone import GraphClone

# Libraries choose their kernels by the alignment of each address, up to this many bytes.
ALIGNMENT = 256


class Binding:
    """One buffer's address in the nodes of an executable. `home` is where the capture had it."""

    def __init__(self, clone: GraphClone, home: int, sites: Sequence[tuple[int, int, int]]) -> None:
        self.home = self.address = home
        by_node: dict[int, list[tuple[int, int]]] = {}
        for node, word, offset in sites:
            by_node.setdefault(node, []).append((word, offset))
        self._nodes = [(*clone.editor(node), tuple(places)) for node, places in by_node.items()]

    def move(self, address: int) -> None:
        # Until every node has it, no address is the present one.
        self.address = 0
        for words, apply, places in self._nodes:
            for word, offset in places:
                words[word] = address + offset
            apply()
        self.address = address
