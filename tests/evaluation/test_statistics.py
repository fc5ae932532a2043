import pytest

from treeshot.evaluation.statistics import compute_paired_interval, compute_wilson_interval


def test_intervals_known_inputs_match_reference_values():
    assert compute_wilson_interval([1] * 8 + [0] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    # 6 gains and 1 loss in 20: (5 ± 1.96·sqrt(8 − 25/22)) / 22.
    assert compute_paired_interval([1] * 6 + [0] + [1] * 13, [0] * 6 + [1] * 14) == pytest.approx(
        (-0.0061, 0.4607), abs=1e-4
    )
