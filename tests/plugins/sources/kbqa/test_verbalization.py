import pytest

from treeshot.plugins.sources.kbqa.verbalization import MaskedQuestion, verbalise_relation


def test_masked_question_surrounding_text_is_removed():
    text = "You are helpful. Thanks!\nWho is  Jo_Ames’ boss ? Answer briefly."
    assert MaskedQuestion.from_mention(text, text.index("Jo"), text.index("’")).text == "Who is X's boss?"


@pytest.mark.parametrize(
    "relation",
    ["people.person.place_of_birth", "/people/person/place_of_birth", "__people__person__place_of_birth"],
)
def test_verbalise_relation_freebase_spellings_return_same_names(relation):
    assert verbalise_relation(relation) == ("place of birth", "person place of birth")
