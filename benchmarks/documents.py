"""Measure the `vector` source's latency and hit rate on generated documents, at two sizes a factor of ten apart.

    python -m benchmarks.documents                               # the configured encoder
    python -m benchmarks.documents --stub-encoder --passages 2000    # all but the encoder
    python -m benchmarks.documents --chinese --passages 50

Each document states ten facts about a fictional company, one per paragraph. Text, Markdown, HTML and PDF each
make up a quarter of the documents. A question asks for one fact. `benchmarks.commands` times their ingestion.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import textwrap
from pathlib import Path

from reportlab.pdfgen.canvas import Canvas

from benchmarks.stub_encoder import StubEncoder
from treeshot.kb_builder import embedding
from treeshot.kb_builder.documents import ingestion
from treeshot.pipeline import RequestOptions
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import load_settings
from treeshot.store import collections, documents
from treeshot.types import Problem

QUESTION_COUNT = 100
ENGLISH_TEMPLATES = {
    "{} was founded by {}.": "Who started {}?",
    "{} has its head office in {}.": "Where is {} based?",
    "The best-selling product of {} is the {}.": "What does {} sell most of?",
    "{} buys its steel from {}.": "Who supplies {} with steel?",
    "The accounts of {} are audited by {}.": "Who is the auditor of {}?",
    "{} ships its goods through the port of {}.": "Which port does {} use?",
    "The chief rival of {} is {}.": "Who competes with {}?",
    "{} sponsors the football club {}.": "Which team does {} support?",
    "The staff magazine of {} is called {}.": "What do the employees of {} read?",
    "{} borrows from the bank {}.": "Who lends money to {}?",
}
CHINESE_TEMPLATES = {
    "{}公司的创始人是{}。": "谁创办了{}公司？",
    "{}公司的总部设在{}。": "{}的总部在哪里？",
    "{}公司最畅销的产品是{}。": "{}什么产品卖得最好？",
    "{}公司从{}采购钢材。": "谁向{}供应钢材？",
    "{}公司的账目由{}审计。": "{}的审计师是谁？",
    "{}公司的货物经{}港运出。": "{}使用哪个港口？",
    "{}公司的主要对手是{}。": "谁在和{}竞争？",
    "{}公司赞助{}足球俱乐部。": "{}支持哪支球队？",
    "{}公司的员工杂志叫{}。": "{}的员工读什么刊物？",
    "{}公司向{}银行借款。": "谁给{}贷款？",
}
FILLER_SENTENCES = {
    False: [
        "This was last confirmed in the report for the year {}, and nothing has changed since.",
        "The board discussed the matter at length in {} and saw no reason to act.",
        "Older brochures, printed before {}, say otherwise and should not be relied on.",
        "Readers who want the details will find them on page {} of the archive.",
    ],
    True: [
        "这一点在{}年的报告中得到确认，此后没有变化。",
        "董事会于{}年详细讨论过此事，认为无需处理。",
        "{}年以前印刷的手册说法不同，不应采信。",
        "详细情况见档案第{}页，读者可以自行查阅。",
    ],
}


def generate_name(rng, chinese):
    if chinese:
        return "".join(
            rng.choices("青岚沧澜翠屏鸿泰瑞丰景腾凯旭辰宇恒盛嘉禾锦程远卓铭泽松柏云川星海华林东明", k=3)
        )
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(4)).title()


def write_document(path, paragraphs):
    if path.suffix != ".pdf":
        template = "<p>{}</p>\n" if path.suffix == ".html" else "{}\n\n"
        path.write_text("".join(map(template.format, paragraphs)), encoding="utf-8")
        return
    canvas = Canvas(str(path))
    page = canvas.beginText(50, 800)
    page.textLines("\n\n".join(textwrap.fill(paragraph, 85) for paragraph in paragraphs))
    canvas.drawText(page)
    canvas.save()


def generate_documents(directory, passages, chinese, seed):
    """Write documents to `directory` and return `(question, answer_sentence)` pairs."""
    rng = random.Random(seed)
    facts = CHINESE_TEMPLATES if chinese else ENGLISH_TEMPLATES
    texts = []
    questions = []
    suffixes = (".txt", ".md", ".html") if chinese else (".txt", ".md", ".html", ".pdf")
    separator = "" if chinese else " "
    names = {}
    while len(names) < passages // len(facts):
        names[generate_name(rng, chinese)] = None
    directory.mkdir()
    for number, name in enumerate(names):
        for fact, question in facts.items():
            fillers = [
                filler.format(rng.randint(1950, 2020))
                for filler in rng.sample(FILLER_SENTENCES[chinese], rng.randint(2, 4))
            ]
            questions.append(
                (question.format(name), sentence := fact.format(name, generate_name(rng, chinese)))
            )
            texts.append(separator.join([sentence, *fillers]))
        write_document(directory / f"{number}{suffixes[number % len(suffixes)]}", texts[-len(facts) :])
    return rng.sample(questions, min(QUESTION_COUNT, len(questions)))


async def run_queries(runtime: Runtime, name, questions):
    """Return each question's latency in milliseconds, and whether each retrieved passage contains its answer."""
    latencies_ms = []
    hit_flags = []
    for question, sentence in questions:
        options = await runtime.pipeline.resolve_options(RequestOptions(name, sources=("vector",)))
        selection = await runtime.pipeline.select(build_question(Problem(question)), options)
        latencies_ms.append(1000 * selection.trace.seconds["vector"])
        hit_flags.append([sentence in item.text for item in selection.evidence])
    return latencies_ms, hit_flags


async def measure_collection(runtime: Runtime, directory, size, arguments):
    database = runtime.database
    encoder = runtime.encoder
    settings = runtime.settings
    name = directory.name
    questions = generate_documents(directory, size, arguments.chinese, arguments.seed)
    assert not ingestion.ingest_documents(database, name, [directory], settings.documents).errors
    embedding.embed_collection(database, encoder, name, settings.retrieval)
    latencies_ms, hit_flags = await run_queries(runtime, name, questions)
    metrics = {"passages": f"{documents.get_document_counts(database, name)['passages']:,}"}
    metrics["`vector`, median ms"] = f"{statistics.median(latencies_ms):.1f}"
    metrics["`vector`, 95th percentile ms"] = f"{statistics.quantiles(latencies_ms, n=20)[-1]:.1f}"
    if not arguments.stub_encoder:
        metrics["the correct passage is first, %"] = (
            f"{100 * statistics.mean(any(flags[:1]) for flags in hit_flags):.0f}"
        )
        metrics["the correct passage is retrieved, %"] = f"{100 * statistics.mean(map(any, hit_flags)):.0f}"
    if arguments.chinese:
        cosine_settings = settings.documents.model_copy(update={"pair_weight": 0})
        async with Runtime(
            settings.model_copy(update={"documents": cosine_settings}), encoder=encoder
        ) as cosine_runtime:
            _, hit_flags = await run_queries(cosine_runtime, name, questions)
        metrics["retrieved by cosine alone, %"] = f"{100 * statistics.mean(map(any, hit_flags)):.0f}"
    return metrics


async def main(arguments):
    with tempfile.TemporaryDirectory() as temporary_directory:
        settings = load_settings(data_dir=Path(temporary_directory, "data")).model_copy(
            update={"database": None}
        )
        async with Runtime(settings, encoder=StubEncoder() if arguments.stub_encoder else None) as runtime:
            collections.list_names(runtime.database)  # starts the server
            await runtime.warm_up(models=False, load_image_tower=False)
            small, large = [
                await measure_collection(runtime, Path(temporary_directory, str(size)), size, arguments)
                for size in (arguments.passages, 10 * arguments.passages)
            ]
    print("| | small | ten times larger |\n|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]} | {large[name]} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--passages", type=int, default=200, help="passages in the smaller input")
    parser.add_argument("--stub-encoder", action="store_true", help="replace the encoder with a stub")
    parser.add_argument("--chinese", action="store_true", help="write and ask in Chinese, with no PDFs")
    parser.add_argument("--seed", type=int, default=1)
    asyncio.run(main(parser.parse_args()))
