import io

import PIL.Image
import PIL.ImageDraw
import pytest

from tests.support.documents import make_pdf
from tests.support.pipeline import run_pipeline
from treeshot.cli.progress import show_progress
from treeshot.images import normalise
from treeshot.kb_builder.documents import indexing, ingestion
from treeshot.pipeline import RequestOptions
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.types import Problem


def draw_shape(shape, colour, box=(56, 56, 200, 200)):
    pixels = PIL.Image.new("RGB", (256, 256), "white")
    buffer = io.BytesIO()
    getattr(PIL.ImageDraw.Draw(pixels), shape)(box, fill=colour)
    pixels.save(buffer, "PNG")
    return buffer.getvalue()


@pytest.mark.model
async def test_index_documents_real_models_retrieve_english_chinese_and_images(
    database_url, document_directory, write_file
):
    write_file(
        "guide.pdf",
        make_pdf(["Wear gloves when you handle acid."], ["Fill the pump with water before starting it."]),
    )
    write_file("青岚.txt", "青岚公司的总部设在杭州。")
    write_file("沧澜.txt", "沧澜公司的总部设在厦门。")
    write_file("a.png", draw_shape("ellipse", "red"))
    write_file("b.png", draw_shape("rectangle", "blue"))
    write_file("signs.md", "# Stop sign\nIt hangs by the door.\n\n![](a.png)\n# Exit sign\n![](b.png)")
    settings = Settings(database=database_url, documents={"description_tokens": 32})
    async with Runtime(settings) as runtime:
        ingestion.ingest_documents(runtime.database, "default", [document_directory], settings.documents)
        dependencies = runtime.database, runtime.encoder, runtime.models.scorer
        result = await indexing.index_documents(*dependencies, settings, show_progress, graph=False)
        assert (result.described, result.faults) == (2, [])

        async def retrieve_evidence(question, *images):
            parsed_question = build_question(Problem(question, tuple(map(normalise, images))))
            return (
                await run_pipeline(runtime, parsed_question, RequestOptions(sources=("vector",)))
            ).evidence

        assert (await retrieve_evidence("How do I prime a pump?"))[0].citations[0].page == 2
        assert "厦门" in (await retrieve_evidence("沧澜的总部在哪里？"))[0].text
        assert not await retrieve_evidence("Who won the World Cup?")
        assert not await retrieve_evidence("谁赢得了世界杯？")
        [circle, *_] = await retrieve_evidence(
            "What is this?", draw_shape("ellipse", "red", (40, 60, 190, 210))
        )
        [square, *_] = await retrieve_evidence("Which sign is a blue square?")
        assert "blue" in square.text
        assert (circle.images[0].data, square.images[0].data) == (
            draw_shape("ellipse", "red"),
            draw_shape("rectangle", "blue"),
        )
