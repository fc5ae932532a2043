from itertools import combinations_with_replacement

import numpy as np
import pytest

from treeshot.plugins.sources.kbqa.phrase_alignment import PhraseAligner
from treeshot.plugins.sources.kbqa.verbalization import MaskedQuestion


@pytest.mark.parametrize("seed", range(30))
def test_phrase_aligner_random_tables_match_brute_force_score(seed):
    rng = np.random.default_rng(seed)
    words = list(rng.permutation(["red", "old", "tall"]))[: rng.integers(1, 4)]
    aligner = PhraseAligner(MaskedQuestion("", "".join(f"'s {word}" for word in words)))
    tables = [
        np.where(np.tri(len(words) + 1).T, rng.normal(size=(len(words) + 1,) * 2), -np.inf) for _ in range(2)
    ]
    alignment = aligner.initial_alignment
    for table in tables:
        alignment = aligner.extend_alignment(alignment, np.stack([table, table]))
    best = max(
        tables[0][a, b] + tables[1][c, d] - 0.3 * (len(words) - (b - a) - (d - c))
        for a, b, c, d in combinations_with_replacement(range(len(words) + 1), 4)
    )
    assert alignment.complete_score == pytest.approx(best)
