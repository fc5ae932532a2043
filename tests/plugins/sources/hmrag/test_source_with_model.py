import pytest

from treeshot.encoder import TransformerEncoder
from treeshot.models.embedded import EmbeddedModel
from treeshot.settings import Settings


@pytest.mark.model
async def test_hmrag_embedded_model_answers_two_hop_question(index_documents, run_source):
    settings = Settings(embedded_model="HuggingFaceTB/SmolVLM-500M-Instruct")
    model = EmbeddedModel(settings)
    encoder = TransformerEncoder(settings.encoder)
    try:
        await index_documents(
            encoder,
            model,
            bridge="The Orlin Viaduct carries a railway. It was designed by Hester Maudsley and opened in 1878.",
            hester="Hester Maudsley was born in Thursby.",
            other="Tom Garrick, a painter, was born in Kelsall.",
        )
        question = "Where was the designer of the Orlin Viaduct born?"
        selection = await run_source("hmrag", question, model, encoder=encoder, deadline_ms=500_000)
    finally:
        await model.aclose()
    assert selection.evidence[0].answers == ("Thursby",)
    assert {citation.document for item in selection.evidence for citation in item.citations} == {
        "bridge",
        "hester",
    }
    assert [step["sources"]["graph"]["answer"] for step in selection.source_details["hmrag"]["steps"]] == [
        "Hester Maudsley",
        "Thursby",
    ]
