import numpy as np
import pytest

from tests.support.fakes import make_example, make_hit
from treeshot.ranking.knn_vote import compute_support, tally_votes
from treeshot.types import Problem


def test_compute_support_orthogonal_neighbours_matches_formula():
    # The offsets are orthogonal, with squared lengths 1 and 4, so the weights are proportional to 1/1.1 and 1/4.4.
    assert compute_support(np.zeros(2), np.array([[1, 0], [0, 2]]), ["a", "b"]) == pytest.approx(
        [0.8, 0.2], abs=1e-4
    )


def test_compute_support_many_duplicates_lose_to_nearer_example():
    neighbours = np.array([[1, 0]] + [[0, 1.2]] * 30)
    shares = compute_support(np.zeros(2), neighbours, ["near"] + ["Copy", "copy."] * 15)
    assert shares[0] > 0.5 > shares[1] == shares[2]


def test_compute_support_exact_match_receives_entire_vote():
    assert compute_support(np.ones(2), np.array([[1, 1], [1, 1], [1, 0]]), ["a", "a", "b"]) == pytest.approx(
        [1, 1, 0], abs=1e-3
    )


def test_tally_votes_query_with_choices_excludes_other_answers():
    hits = [
        make_hit(make_example(answer, answer=answer), support=share)
        for answer, share in [("owl", 0.7), ("cat", -0.1), ("Dog", 0.4)]
    ]
    assert list(tally_votes(Problem("?", (), ("cat", "dog")), hits).items()) == [("dog", 0.4), ("cat", 0)]
