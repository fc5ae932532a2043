from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.sources import MAP
from treeshot.augmentation.budget import apply_budget
from treeshot.augmentation.learned_limits import LearnedLimits
from treeshot.evidence import Evidence, render_evidence
from treeshot.pipeline import Selection
from treeshot.prompts.question_parser import build_question
from treeshot.settings.serving import BudgetSettings
from treeshot.types import Problem

QUESTION = build_question(Problem("What is the capital of Quux?"))


PROPERTY_SETTINGS = settings(
    derandomize=True, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck)
)


@PROPERTY_SETTINGS
@given(
    st.lists(st.tuples(st.integers(1, 900), st.booleans()), max_size=8),
    st.integers(0, 900),
    st.integers(0, 3),
)
def test_apply_budget_any_evidence_fits_budget_in_order(rows, tokens, images):
    evidence = [
        Evidence("s", "x" * size, MAP.images * has_image, score=-index)
        for index, (size, has_image) in enumerate(rows)
    ]
    budget = BudgetSettings(tokens=tokens, images=images)
    selection, fallbacks = apply_budget(Selection(evidence=evidence), QUESTION, budget, LearnedLimits(), 0)
    retained_evidence = selection.evidence
    assert not retained_evidence or (
        len(render_evidence(retained_evidence).text) <= 3 * tokens
        and len(render_evidence(retained_evidence).images) <= images
    )
    assert [item.score for item in retained_evidence] == sorted(
        (item.score for item in retained_evidence), reverse=True
    )
    assert bool(fallbacks) == (retained_evidence != evidence)
    assert retained_evidence or all(size + 80 > 3 * tokens for size, _ in rows)
