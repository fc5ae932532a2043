"""An LRU cache of the attention keys and values of recent prompts. Common prefixes are stored once."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from treeshot.models.tokens import common_prefix_length

BLOCK_SIZE = 32


@dataclass(eq=False, slots=True)
class _Block:
    keys: Sequence[Hashable]
    state: Any
    """An array whose second-last axis has one entry per key."""
    parent: _Block | None
    children: list[_Block] = field(default_factory=list)


class PrefixCache:
    """A trie of blocks, limited to `max_bytes`. Matching is per token, so a match may end inside a block."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        self.size_bytes = 0
        self._root = _Block((), None, None)
        self._lru_order: OrderedDict[_Block, None] = OrderedDict()

    def match_prefix(self, keys: Sequence[Hashable]) -> list[Any]:
        """Return the block states, in order, of the longest stored prefix of `keys`."""
        block = self._root
        path = []
        states = []
        for start in range(0, len(keys), BLOCK_SIZE):
            match_length, block = _find_longest_match(block, keys[start : start + BLOCK_SIZE])
            if match_length:
                path.append(block)
                states.append(block.state[..., :match_length, :])
            if match_length < BLOCK_SIZE:
                break
        self._mark_used(path)
        return states

    def insert_prefix(self, keys: Sequence[Hashable], get_state: Callable[[int, int], Any]) -> None:
        """Store `keys`, calling `get_state(start, end)` for each block that is not stored yet."""
        parent = self._root
        path = []
        for start in range(0, len(keys), BLOCK_SIZE):
            block_keys = keys[start : start + BLOCK_SIZE]
            match_length, block = _find_longest_match(parent, block_keys)
            if match_length < len(block_keys):
                if match_length and match_length == len(
                    block.keys
                ):  # the new block extends this partial block
                    self._evict_leaf(block)
                block = _Block(block_keys, get_state(start, start + len(block_keys)), parent)
                parent.children.append(block)
                self.size_bytes += block.state.nbytes
            path.append(parent := block)
        self._mark_used(path)
        while self.size_bytes > self._max_bytes:
            self._evict_leaf(next(iter(self._lru_order)))

    def _mark_used(self, path: Sequence[_Block]) -> None:
        # In reverse order, a parent is always newer than its children, so the oldest block is a leaf.
        for block in reversed(path):
            self._lru_order[block] = None
            self._lru_order.move_to_end(block)

    def _evict_leaf(self, leaf: _Block) -> None:
        assert leaf.parent
        leaf.parent.children.remove(leaf)
        del self._lru_order[leaf]
        self.size_bytes -= leaf.state.nbytes


def _find_longest_match(parent: _Block, block_keys: Sequence[Hashable]) -> tuple[int, _Block]:
    matches = ((common_prefix_length(child.keys, block_keys), child) for child in parent.children)
    return max(matches, key=lambda match: match[0], default=(0, parent))
