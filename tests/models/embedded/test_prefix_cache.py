import zlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from treeshot.models.embedded.prefix_cache import BLOCK_SIZE, PrefixCache

runs = st.tuples(st.integers(0, 1), st.sampled_from([1, 7, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1]))
prompts = st.lists(runs, min_size=1, max_size=5).map(lambda runs: [k for k, n in runs for _ in range(n)])


def compute_states(keys):
    """Return one row per key. As in a model, each row depends on all keys up to it."""
    return np.array([[zlib.crc32(bytes(keys[: i + 1]))] for i in range(len(keys))], np.int64)


def insert_prompt(cache, keys):
    cache.insert_prefix(keys, lambda start, end: compute_states(keys)[start:end])


def get_match_length(cache, keys):
    rows = [row for block in cache.match_prefix(keys) for row in block]
    assert np.array_equal(np.ravel(rows), compute_states(keys)[: len(rows)].ravel())
    return len(rows)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(prompts, max_size=8))
def test_match_prefix_random_prompts_returns_longest_stored_prefix(sequence):
    cache = PrefixCache(10**9)
    for i, keys in enumerate(sequence):
        match_lengths = [
            n for n in range(len(keys) + 1) if any(keys[:n] == earlier[:n] for earlier in sequence[:i])
        ]
        assert get_match_length(cache, keys) == max(match_lengths, default=0)
        insert_prompt(cache, keys)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(prompts, max_size=12), st.integers(0, 2000))
def test_insert_prefix_over_max_bytes_evicts_and_keeps_newest_prompt(sequence, max_bytes):
    cache = PrefixCache(max_bytes)
    for keys in sequence:
        get_match_length(cache, keys)
        insert_prompt(cache, keys)
        assert cache.size_bytes <= max_bytes
        assert get_match_length(cache, keys) == len(keys) or 8 * (len(keys) + BLOCK_SIZE) > max_bytes


def test_insert_prefix_common_prefix_is_stored_once():
    cache = PrefixCache(8 * 20 * BLOCK_SIZE)
    shared_prefix = [0] * 10 * BLOCK_SIZE
    siblings = [shared_prefix + [i] * BLOCK_SIZE for i in range(1, 11)]
    for keys in siblings:
        insert_prompt(cache, keys)
    assert all(get_match_length(cache, keys) == len(keys) for keys in siblings)
