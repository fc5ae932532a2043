from tests.support.rerankers import make_neighbours
from treeshot.ranking.calibration import Calibration
from treeshot.types import Problem


def test_calibration_majority_answer_outside_choices_returns_low_probability():
    hits = make_neighbours(["bird"] * 9 + ["cat"])
    calibration = Calibration(trust=(1, 0, 1))
    assert calibration.estimate_probabilities(Problem("?", (), ("cat", "dog")), hits)["cat"] < 0.1
