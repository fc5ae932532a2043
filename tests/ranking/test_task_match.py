import pytest

from tests.support.fakes import make_hit
from treeshot.encoder import TextTower
from treeshot.ranking.task_match import match_task
from treeshot.settings.storage import EncoderSettings
from treeshot.types import Example, Problem


@pytest.mark.model
async def test_match_task_real_encoder_separates_paraphrases_from_questions_on_same_subject():
    tower = TextTower(EncoderSettings().text, None)
    vectors = {}

    async def encode_sentences(sentences):
        if missing_sentences := [sentence for sentence in sentences if sentence not in vectors]:
            vectors.update(
                zip(missing_sentences, (item.pooled for item in tower(missing_sentences)), strict=True)
            )
        return vectors

    question = "What is the condition of this bean leaf?"
    shortlist = [make_hit(Example("a", Problem(question), ("bean rust",)))]
    expected_matches = {
        Problem("What's wrong with my bean plant?"): True,
        Problem("", system="You diagnose diseases of bean leaves from photos."): True,
        Problem(question, system="You work for a garden centre. If the image is blurry, say so."): True,
        Problem("What colour is this bean leaf?"): False,
        Problem("How do I treat this?"): False,
        Problem(question, system="Flag any PII in the image."): False,
    }
    matches = {
        problem: bool((await match_task(problem, shortlist, encode_sentences)).hits)
        for problem in expected_matches
    }
    assert matches == expected_matches
