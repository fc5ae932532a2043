"""Run the manual's examples, and check that its links, commands, settings and headers exist."""

import asyncio
import base64
import json
import re
import sys
import tomllib
from contextlib import AsyncExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import get_args
from urllib.parse import unquote, urlsplit

import openai
import psycopg
import pytest
import typer
from pydantic import BaseModel
from typer.testing import CliRunner

from tests.support import harness
from tests.support.fakes import ColourEncoder, ScriptedModel, make_image
from tests.support.manual import PAGES, ROOT, ManualPage, split_commands
from treeshot.cli import app
from treeshot.encoder import TransformerEncoder
from treeshot.models.roles import Models
from treeshot.pipeline import RequestOptions
from treeshot.plugins import registry
from treeshot.settings import Settings, load_settings

README = ManualPage(ROOT / "README.md")
PLUGINS_PAGE = ManualPage(ROOT / "docs/guides/plugins.md")
for_each_page = pytest.mark.parametrize("page", PAGES, ids=str)


# Links


@for_each_page
def test_links_on_each_page_resolve_to_files_and_headings(page):
    def is_broken(link):
        path = (page.path.parent / unquote(link.path)) if link.path else page.path
        return not path.exists() or (link.fragment and link.fragment not in ManualPage(path).list_anchors())

    links = [urlsplit(link) for link in page.list_links()]
    assert [link.geturl() for link in links if not link.scheme and is_broken(link)] == []


def test_readme_for_every_other_page_has_link():
    assert {str(page) for page in PAGES if page != README} <= set(README.list_links())


# Commands


def list_commands(group, *prefix):
    """Yield `(name, flags)` for each leaf command of `group`."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from list_commands(command, *prefix, name)
        else:
            flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
            yield " ".join((*prefix, name)), flags


FLAGS_BY_COMMAND = dict(list_commands(typer.main.get_command(app)))
COMMAND_PATTERN = re.compile(r"(?m)(?:(?:^| )treeshot |^(?=kb ))(kb [a-z-]+|[a-z]+)([^#&;\n]*)")


def find_documented_commands(page):
    """Yield `(name, flags)` for each command on `page`, including those in examples that are not run."""
    for node in page.find_nodes("code_inline", "fence", "code_block"):
        for name, arguments in COMMAND_PATTERN.findall(node.content):
            yield name, set(re.findall(r"--[a-z-]+", arguments)) - {"--help"}


@for_each_page
def test_commands_on_each_page_exist_with_their_flags(page):
    unknown_commands = [
        (name, flags)
        for name, flags in find_documented_commands(page)
        if name not in FLAGS_BY_COMMAND or not flags <= FLAGS_BY_COMMAND[name]
    ]
    assert unknown_commands == []


def test_manual_for_every_command_has_mention():
    documented_names = {name for page in PAGES for name, _ in find_documented_commands(page)}
    assert FLAGS_BY_COMMAND.keys() - documented_names == set()


# Settings and headers


def list_setting_names(model, prefix=""):
    """Yield the dotted name of each setting and section of `model`."""
    for name, field in model.model_fields.items():
        yield prefix + name
        for annotation in field.annotation, *get_args(field.annotation):
            if isinstance(annotation, type) and issubclass(annotation, BaseModel):
                yield from list_setting_names(annotation, f"{prefix}{name}.")


@for_each_page
def test_dotted_settings_on_each_page_exist(page):
    setting_names = set(list_setting_names(Settings))
    sections = "|".join({name.partition(".")[0] for name in setting_names if "." in name})
    documented_names = set(re.findall(rf"`((?:{sections})\.\w+)[` ]", page.text))
    stage_names = {"hmrag.web", "hmrag.unaided"}
    assert documented_names - stage_names - setting_names == set()


def test_headers_page_compared_with_source_lists_exactly_its_headers():
    def find_headers(*texts):
        return set(re.findall(r"x-treeshot-[a-z-]+|server-timing", " ".join(texts).lower()))

    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("treeshot/**/*.py")]
    option_names = [field.name for field in fields(RequestOptions) if field.name != "held_out" and field.repr]
    expected = find_headers(*sources, *(f"x-treeshot-{name.replace('_', '-')}" for name in option_names))
    assert find_headers(*ManualPage(ROOT / "docs/reference/headers.md").list_first_cells()) == expected
    assert find_headers(*(page.text for page in PAGES)) == expected


# Examples

SKIPPED_EXAMPLE_PATTERN = re.compile(
    r"\./run|pytest|docker|sglang|benchmarks|_API_KEY=\.\.\."  # Need an installation or external service.
    r"|treeshot doctor"  # Needs a real vision model.
    r"|async def|entry-points|CREATE ROLE"  # Have dedicated tests.
)
QUESTION = "What is wrong with this leaf?"
TEXT_FILES = {
    "films.tsv": "Red Sky\tdirector\tAda Pike\nAda Pike\tborn\tOslo\n",
    "manuals/pump.md": "The filter is changed every 200 hours.",
    "notes.md": "Prime the pump.",
    "notes/acme.md": "The founder of Acme was born in Oslo.",
    "facts.jsonl": json.dumps({"question": "How often is the filter changed?", "answer": "200 hours"}),
    "solved.jsonl": json.dumps({"question": "Who directed Red Sky?", "answer": "Ada Pike"}),
}


def create_input_files():
    """Create, in the working directory, the files that the manual's examples read."""
    rows = []
    for index in range(12):
        answer, colour = ("healthy", (index, 255, 0)) if index % 2 else ("rust", (255, index, 0))
        image_path = f"photos/{answer}/{index}.png"
        rows.append({"id": f"e{index}", "image": image_path, "question": QUESTION, "answer": answer})
        write_file(image_path, make_image(colour))
    for path in "leaf.jpg", "leaves/1.jpg", "receipts/1.jpg":
        write_file(path, make_image("red", format="JPEG"))
    write_file("examples.jsonl", "\n".join(map(json.dumps, rows[:10])).encode())
    write_file("queries.jsonl", "\n".join(map(json.dumps, rows[10:])).encode())
    for path, text in TEXT_FILES.items():
        write_file(path, text.encode())
    create_request_log()


def create_request_log():
    """Create the structured extraction guide's log, with two vendors and distinct totals."""
    rows = []
    for index in range(20):
        vendor, colour = ("Acme", (index, 255, 0)) if index % 2 else ("Birch", (255, index, 0))
        content = [
            {"type": "image_url", "image_url": {"url": harness.make_data_url(make_image(colour))}},
            {"type": "text", "text": "Extract the vendor and the total."},
        ]
        request = {
            "messages": [{"role": "user", "content": content}],
            "response_format": {"type": "json_object"},
        }
        message = {"role": "assistant", "content": json.dumps({"vendor": vendor, "total": index})}
        rows.append({"request": request, "response": {"choices": [{"message": message}]}})
    write_file("requests.jsonl", "\n".join(map(json.dumps, rows[:16])).encode())
    write_file("held-out.jsonl", "\n".join(map(json.dumps, rows[16:])).encode())


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


class ExampleRunner:
    """Runs code blocks, with `treeshot` in this process and the manual's URLs mapped to test servers."""

    def __init__(self, exit_stack, target):
        self.exit_stack = exit_stack
        self.target = target
        self.proxy = None
        self.serve_settings = None
        self.python_globals = {
            "OpenAI": openai.OpenAI,
            "messages": [harness.make_user_message("red", QUESTION)],
        }

    async def run_block(self, language, code):
        if "localhost:8787" in code and not self.proxy:
            settings = self.serve_settings or load_settings()
            proxy = harness.run_proxy(
                **vars(settings) | {"encoder": TransformerEncoder(settings.encoder, None)}
            )
            self.proxy = await self.exit_stack.enter_async_context(proxy)
        image_base64 = base64.b64encode(make_image("red")).decode()
        code = re.sub(r"(?<=base64,)\.\.\.|iVBORw0KGgo\.\.\.", image_base64, code)
        code = code.replace('"..."', '"12345678"').replace("http://localhost:30000", self.target.url)
        if self.proxy:
            code = re.sub(r"(http://)?localhost:8787", self.proxy.url, code)
        await getattr(self, f"run_{language}")(code)

    async def run_treeshot(self, *arguments):
        result = await asyncio.to_thread(CliRunner().invoke, app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, (arguments, result.output)
        return result.stdout

    async def run_sh(self, script):
        for command_line, (program, *arguments) in split_commands(script):
            if program == "treeshot":
                await self.run_treeshot(*(argument for argument in arguments if argument != "&"))
            else:
                is_proxy_request = program == "curl" and self.proxy.url in command_line
                assert is_proxy_request, f"add this command to SKIPPED_EXAMPLE_PATTERN: {command_line}"
                await self.run_curl(command_line)

    async def run_curl(self, command_line):
        flags = "--silent --include --fail-with-body --noproxy '*'"
        command_line = command_line.replace("curl ", f"curl {flags} ", 1)
        process = await asyncio.create_subprocess_shell(command_line, stdout=asyncio.subprocess.PIPE)
        response = (await process.communicate())[0].decode().lower()
        assert process.returncode == 0 and "x-treeshot-fallback" not in response, response
        assert ("x-treeshot-citations" in response) == ("X-Treeshot-Sources" in command_line), response

    async def run_python(self, code):
        await asyncio.to_thread(exec, code, self.python_globals)

    async def run_sql(self, code):
        write_file("example.sql", code.encode())
        # `treeshot psql` installs signal handlers, so it must run on the main thread.
        result = CliRunner().invoke(app, "psql -v ON_ERROR_STOP=1 -f example.sql -o output.txt")
        assert result.exit_code == 0, code
        output = Path("output.txt").read_text()  # noqa: ASYNC240
        assert not re.search(r"(?m)^(UPDATE|INSERT 0) 0$", output), code

    async def run_toml(self, code):
        write_file("example.toml", code.encode())
        load_settings(Path("example.toml"))

    async def run_json(self, code):
        write_file("example.jsonl", code.encode())
        assert json.loads(await self.run_treeshot("kb", "import", "example.jsonl", "--json"))["added"] == 1


@pytest.fixture
async def runner(database_url, sql, monkeypatch, tmp_path):
    """An `ExampleRunner` with the input files created and `examples.jsonl` imported."""
    monkeypatch.chdir(tmp_path)
    create_input_files()
    sql("CREATE TABLE my_films AS SELECT 'Heat' AS title, 'Michael Mann' AS director")
    model = ScriptedModel(lambda *_: "rust", lambda *_: -1.0)
    monkeypatch.setattr(
        "treeshot.runtime.Models", lambda settings: Models(settings, scorer=model, target=model)
    )
    monkeypatch.setattr(TransformerEncoder, "encode", lambda _, problems: ColourEncoder().encode(problems))
    async with harness.run_upstream() as target, AsyncExitStack() as exit_stack:
        runner = ExampleRunner(exit_stack, target)
        monkeypatch.setattr("treeshot.proxy.server.run_server", partial(setattr, runner, "serve_settings"))
        monkeypatch.setenv("TREESHOT_DATABASE", database_url)
        monkeypatch.setenv("TREESHOT_TARGET", target.url)
        monkeypatch.setenv("TREESHOT_KBQA__FLOOR", "-100")  # The mock scorer gives every path zero gain.
        monkeypatch.setenv("OPENAI_BASE_URL", f"{target.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        await runner.run_treeshot("kb", "import", "examples.jsonl")
        yield runner


def list_runnable_blocks(page):
    blocks = page.list_code_blocks("sh", "python", "sql", "toml", "json")
    return [(language, code) for language, code in blocks if not SKIPPED_EXAMPLE_PATTERN.search(code)]


@pytest.mark.parametrize("page", [page for page in PAGES if list_runnable_blocks(page)], ids=str)
async def test_examples_in_page_order_succeed(page, runner, monkeypatch):
    if "$TREESHOT_API_KEY" in page.text:
        monkeypatch.setenv("TREESHOT_API_KEY", "12345678")
    for language, code in list_runnable_blocks(page):
        await runner.run_block(language, code)


async def test_readme_client_with_image_request_gets_shots(runner):
    await runner.run_block(*README.list_code_blocks("python")[0])
    await runner.run_python("client.chat.completions.create(model='m', messages=messages)")
    *shots, question = runner.target.requests[-1].json["messages"]
    assert [question] == runner.python_globals["messages"] and "rust" in str(shots[-1])


@pytest.fixture
def install_reranker(runner, monkeypatch):
    """A function that installs `code` with the plugin guide's entry point, and returns the reranker's name."""

    def install_code(code):
        _, pyproject = PLUGINS_PAGE.list_code_blocks("toml")[0]
        [(group, entry_points)] = tomllib.loads(pyproject)["project"]["entry-points"].items()
        [(name, function)] = entry_points.items()
        write_file("site/my_package.py", code.encode())
        write_file("site/my_package-1.dist-info/METADATA", b"Name: my-package\nVersion: 1\n")
        write_file(
            "site/my_package-1.dist-info/entry_points.txt", f"[{group}]\n{name} = {function}\n".encode()
        )
        monkeypatch.syspath_prepend("site")
        registry.get_entry_points.cache_clear()
        return name

    monkeypatch.setenv("TREESHOT_FLOOR", "false")
    yield install_code
    registry.get_entry_points.cache_clear()
    sys.modules.pop("my_package", None)


async def test_reranker_example_installed_by_entry_point_selects_one_shot_per_answer(
    runner, install_reranker
):
    name = install_reranker(PLUGINS_PAGE.list_code_blocks("python")[0][1])
    report = await runner.run_treeshot("eval", "queries.jsonl", "--methods", f"top-k,{name}", "--json")
    shot_counts = {method: result["shots"] for method, result in json.loads(report)["methods"].items()}
    assert shot_counts == {"top-k": 3, name: 2}


async def test_model_reranker_example_with_ten_candidates_scores_each_without_fallback(
    runner, install_reranker
):
    name = install_reranker(PLUGINS_PAGE.list_code_blocks("python")[1][1])
    report = await runner.run_treeshot("eval", "queries.jsonl", "--methods", name, "--json")
    result = json.loads(report)["methods"][name]
    assert (result["fallbacks"], result["shots"], result["scorer_requests"]) == (0, 3, 1 + 10)


def test_postgres_setup_example_without_superuser_allows_migration(postgres):
    blocks = ManualPage(ROOT / "docs/guides/postgres.md").list_code_blocks("sql")
    [setup_sql] = [code for _, code in blocks if "CREATE ROLE" in code]
    with postgres.create_database("template0") as url:
        with psycopg.connect(url) as admin_connection:
            admin_connection.execute(setup_sql)
        role_url = f"{url}?user=treeshot&password=choose-one"
        result = CliRunner().invoke(app, ["migrate", "--database", role_url])
        assert result.exit_code == 0, result.exception
