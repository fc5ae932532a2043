import numpy as np
import pytest

from treeshot.encoder import compute_maxsim


def test_maxsim_random_tokens_matches_reference_loop():
    rng = np.random.default_rng(0)
    query = rng.normal(size=(3, 5))
    counts = np.array([2, 0, 4, 1, 0])
    examples = [rng.normal(size=(count, 5)) for count in counts]
    expected = [
        np.mean([max(query_token @ token for token in tokens) for query_token in query]) if len(tokens) else 0
        for tokens in examples
    ]
    assert compute_maxsim(query, np.concatenate(examples), counts) == pytest.approx(expected)
