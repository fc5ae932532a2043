"""Collect treeshot's public surface by running its commands, routes, plugins and Python API.

    python -P tests/collect_public_surface.py [OUTPUT.json]

The entries are merged into OUTPUT.json, by default the `public_surface.json` that `test_public_surface.py`
checks. Run it after adding to the public surface. It removes nothing: for a deliberate breaking change, delete
the entry by hand and put the upgrade step in the changelog. Set PYTHONPATH to collect from another checkout.
A new `--json` command needs a `run_command` call here, and a new route a `send_request` call.

The only undocumented names that it imports are the Typer application and the encoder, which is replaced.
"""

import base64
import importlib.util
import inspect
import io
import json
import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
import zlib
from annotationlib import Format
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, redirect_stderr, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from operator import attrgetter
from pathlib import Path
from typing import get_args

import httpx
import numpy as np
import PIL.Image
import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from typer.testing import CliRunner

from treeshot import api
from treeshot.cli import app
from treeshot.encoder import Embedding, TransformerEncoder, Vectors
from treeshot.evidence import Citation, Evidence

API_KEY = "12345678"
IMAGE_QUESTION = "What is wrong with this leaf?"
TEXT_QUESTION = "Who is the director of Red Sky?"
ANSWERS = ["rust", "healthy", "mildew"]

DOCUMENTED_IMPORTS = {
    "treeshot.api": api.__all__,
    "treeshot.evidence": ["Citation", "Evidence"],
    "treeshot.images": ["normalise"],
    "treeshot.plugins.contract": [
        "Query",
        "Reranker",
        "Source",
        "Hit",
        "Problem",
        "Turn",
        "Sampling",
        "Node",
    ],
}
DOCUMENTED_MEMBERS = {
    "Augmented": "messages examples rerank fallbacks evidence citations",
    "Evidence": "source text images citations score answers",
    "Example": """id answer answers reasoning metadata problem.question problem.images problem.choices
        problem.hint""",
    "Hit": "example serial stressed similarity.score similarity.image similarity.text similarity.support",
    "Query": """ask.problem scorer.sample scorer.logprob surrogate.sample surrogate.logprob prompt neighbours
        calibration settings collection state space deadline stage services.encode services.call
        services.database services.shared services.cache workings explain best_so_far""",
    "Reference": "number source document page url",
    "Treeshot": "augment aaugment add correct get examples delete close __enter__ __aenter__",
}
DATA_KEYED_OBJECT = re.compile(
    r"(\b(vote|belief|chances|faults|refused|fallback_causes|methods)|^utility\.search)$"
)
"""Matches the path of a JSON object whose keys are data, such as answers or ids. They are recorded as `*`."""

surface = defaultdict(set)


# Recording


def list_key_paths(value, path=""):
    """Return the path of every key in `value`. All levels of a search tree below the root share one path."""
    if isinstance(value, list):
        path = f"{path}[]".replace("children[].children[]", "children[]")
        return {key_path for item in value for key_path in list_key_paths(item, path)}
    paths = set()
    for key, child in value.items() if isinstance(value, dict) else ():
        child_path = f"{path}.{'*' if DATA_KEYED_OBJECT.search(path) else key}".lstrip(".")
        paths |= {child_path} | list_key_paths(child, child_path)
    return paths


def record_keys(section, value):
    surface[f"JSON: {section}"] |= list_key_paths(value)


def record_members(type_name, instance):
    for member in DOCUMENTED_MEMBERS[type_name].split():
        with suppress(AttributeError):
            attrgetter(member)(instance)
            surface["Python members"].add(f"{type_name}.{member}")


def record_parameters(function):
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    for index, parameter in enumerate(parameters):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            surface["Python parameters"].add(f"{function.__name__}: {index} {parameter.name}")


def record_settings(model, prefix=""):
    for name, field in model.model_fields.items():
        types = (field.annotation, *get_args(field.annotation))
        if sections := [item for item in types if isinstance(item, type) and issubclass(item, BaseModel)]:
            record_settings(sections[0], f"{prefix}{name}.")
        elif field.is_required() or name == "data_dir":  # its default depends on the user
            surface["settings"].add(prefix + name)
        else:
            default = json.dumps(field.get_default(call_default_factory=True), default=str)
            surface["settings"].add(f"{prefix}{name} = {default}".replace('"', "'"))


def record_commands(group, prefix=""):
    for name, command in group.commands.items():
        surface["commands"].add(prefix + name)
        if hasattr(command, "commands"):
            record_commands(command, f"{prefix}{name} ")
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for index, argument in enumerate(arguments, 1):
            surface["commands"].add(f"{prefix}{name} ARGUMENT{index}{'...' * (argument.nargs == -1)}")
        for option in (parameter for parameter in command.params if parameter not in arguments):
            default = "" if option.default in (None, False, "") else f" = {option.default}"
            surface["commands"] |= {f"{prefix}{name} {flag}{default}" for flag in option.opts}
            surface["commands"] |= {f"{prefix}{name} {flag}" for flag in option.secondary_opts}


def record_imports():
    for module_name, names in DOCUMENTED_IMPORTS.items():
        module = importlib.import_module(module_name)
        surface["imports"] |= {f"{module_name}.{name}" for name in names if hasattr(module, name)}
    # Read the source: importing the gateway loads LiteLLM's proxy, which is slow. The gateway's tests do that.
    source = Path(importlib.util.find_spec("treeshot.proxy.gateway").origin).read_text()
    if "callback" in compile(source, "gateway", "exec").co_names:
        surface["imports"].add("treeshot.proxy.gateway.callback")
    for entry_point in distribution("treeshot").entry_points:
        assert callable(entry_point.load()), entry_point
        surface["entry points"].add(f"{entry_point.group}: {entry_point.name}")
    for path in Path(api.__file__).parent.glob("migrations/*.sql"):
        surface["migrations"].add(path.name)


# Test doubles and input files


def embed_tokens(tokens, width):
    """Use only correctly rounded arithmetic, so that the stored bytes are the same on every CPU."""
    rows = np.eye(width, dtype=np.float32)[[zlib.crc32(token.encode()) % width for token in tokens]]
    total = rows.sum(axis=0)
    return Vectors(total / np.sqrt(max((total * total).sum(), np.float32(1))), rows)


def encode_problems(_encoder, problems):
    return [
        Embedding(
            embed_tokens([character for image in problem.images for character in image.digest[:3]], 4),
            embed_tokens(re.findall(r"\w+", problem.question.lower()), 32),
        )
        for problem in problems
    ]


class MockServer(BaseHTTPRequestHandler):
    """Serves vLLM's chat completions API and SearXNG's search API."""

    def do_GET(self):
        self.send_json({"data": [{"id": "mock", "owned_by": "vllm"}]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/search":
            result = {
                "title": "Red Sky",
                "url": "https://example.org",
                "content": "Ada Pike directed Red Sky.",
            }
            return self.send_json({"results": [result]})
        messages = json.loads(body).get("messages", [])
        text = "Ada Pike" if b"Red Sky" in body else "rust"
        token = {"token": text, "logprob": -0.5}
        choice = {
            "message": {"role": "assistant", "content": text},
            "logprobs": {"content": [token | {"top_logprobs": [token]}]},
        }
        usage = {"prompt_tokens": len(messages), "completion_tokens": 1}
        return self.send_json(
            {"choices": [choice], "usage": usage, "prompt_logprobs": [{"1": token}] * len(messages)}
        )

    def send_json(self, value):
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


async def probe_reranker(query, hits, k):
    record_members("Query", query)
    record_members("Hit", hits[0])
    record_settings(type(query.settings))
    return hits[:k]


async def probe_source(_query):
    """Return more citations than fit in the response header."""
    citations = tuple(Citation(f"document {page}", page, "https://example.org") for page in range(1, 60))
    return [Evidence("probe", "Red Sky is a film.", citations=citations)]


def create_image_url(index):
    """Use BMP, whose bytes, and therefore digest, do not depend on a compression library."""
    output = io.BytesIO()
    PIL.Image.new("RGB", (32, 32), (200, index, 0)).save(output, "BMP")
    return f"data:image/bmp;base64,{base64.b64encode(output.getvalue()).decode()}"


def create_messages(image_index=99):
    content = [
        {"type": "image_url", "image_url": {"url": create_image_url(image_index)}},
        {"type": "text", "text": f"{IMAGE_QUESTION}\nA. rust\nB. healthy\nC. mildew"},
    ]
    return [{"role": "user", "content": content}]


def write_input_files():
    rows = [
        {"id": f"e{i}", "image": create_image_url(i), "question": IMAGE_QUESTION, "answer": ANSWERS[i % 3]}
        for i in range(12)
    ]
    conflict = rows[0] | {"id": "conflict", "answer": "healthy"}
    without_id = {"image": create_image_url(50), "question": "Which?", "choices": ANSWERS, "hint": "Look."}
    examples = [*rows, conflict, without_id | {"answer": "rust"}, {"question": "No answer?"}]
    files = {
        "examples.jsonl": "\n".join(map(json.dumps, examples)),
        "queries.jsonl": json.dumps({"question": TEXT_QUESTION, "answer": "Ada Pike"}),
        "triples.tsv": "Red Sky\tdirector\tAda Pike\nAda Pike\tborn\tOslo\nincomplete\n",
        "documents/film.md": "The director of Red Sky is Ada Pike.",
        "documents/broken.pdf": "not a PDF",
        "documents/unsupported.xyz": "skipped",
        "latin.txt": "Pumps need oil.",
        "sql/0001_empty.sql": "SELECT 1;",
        "site/probe-1.dist-info/METADATA": "Name: probe\nVersion: 1\n",
        "site/probe-1.dist-info/entry_points.txt": (
            "[treeshot.rerankers]\nprobe = __main__:probe_reranker\n"
            "[treeshot.sources]\nprobe = __main__:probe_source\n"
        ),
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    first_page, second_page = (PIL.Image.radial_gradient("L"), PIL.Image.linear_gradient("L"))
    first_page.save("documents/scan.tiff", save_all=True, append_images=[second_page])


# Commands and the database


def run_command(command, arguments=""):
    """Record the keys of `treeshot COMMAND ARGUMENTS --json`. Invalid input rows give exit status 1."""
    result = CliRunner().invoke(app, f"{command} {arguments} --json", catch_exceptions=False)
    assert result.exit_code in (0, 1) and result.stdout, (command, result.output)
    record_keys(f"treeshot {command}", json.loads(result.stdout))


def query_database(sql):
    result = CliRunner().invoke(app, ["psql", "-At", "-o", "rows.txt", "-c", sql], catch_exceptions=False)
    assert result.exit_code == 0, sql
    return Path("rows.txt").read_text().splitlines()


def build_knowledge_base():
    run_command("migrate", "--dir sql")
    run_command("kb import", "examples.jsonl --dry-run")
    run_command("kb import", "examples.jsonl")
    run_command("kb add-triples", "triples.tsv")
    run_command("kb add-documents", "documents --base-url https://example.org/")
    run_command("kb add-documents", "latin.txt --encoding cp1252")
    run_command("kb embed")


def run_reporting_commands():
    run_command("kb reason", "--limit 1")
    run_command("kb documents")
    run_command("kb stats")
    run_command("kb export", "exported")
    run_command("doctor")
    run_command("demo", "--queries 1")
    run_command("eval", "queries.jsonl --methods zero-shot,vector,kbqa --out evaluation")
    run_command("tune", "--methods top-k --shot-counts 1 --limit 2")
    run_command("defaults", "--sources examples --rerank off --shots 2")
    surface["output files"] |= {
        str(path) for name in ("evaluation", "treeshot-tune", "exported") for path in Path(name).iterdir()
    }
    record_keys("eval results.json", json.loads(Path("evaluation/results.json").read_text()))
    for section, path in ("eval journal", "evaluation/journal.jsonl"), ("export", "exported/examples.jsonl"):
        for line in Path(path).read_text().splitlines():
            record_keys(section, json.loads(line))


def run_deleting_commands():
    run_command("kb remove-triples", "--subject 'Ada Pike'")
    Path("unloaded.tsv").write_bytes(Path("triples.tsv").read_bytes())
    run_command("kb remove-triples", "unloaded.tsv")
    run_command("kb delete", "--all --yes")
    run_command("kb history")
    run_command("kb restore", "--since 2000-01-01 --no-embed")
    run_command("kb purge", "--all --yes")


def record_database():
    queries = {
        "SQL columns": """SELECT table_name || '.' || column_name || ' ' || udt_name
            FROM information_schema.columns WHERE table_schema = 'treeshot'""",
        "SQL functions": """SELECT proname || '(' || pg_get_function_identity_arguments(oid) || ')'
            FROM pg_proc WHERE pronamespace = 'treeshot'::regnamespace AND prorettype <> 'trigger'::regtype""",
        "stored values": """
            SELECT 'calibration key: ' || jsonb_object_keys(calibration) FROM treeshot.spaces
            UNION SELECT 'encoder name: ' || encoder FROM treeshot.spaces
            UNION SELECT 'collection default: ' || key || ' = ' || replace(value::text, '"', '''')
                FROM treeshot.collections, jsonb_each(defaults)
            UNION SELECT 'content id: ' || id FROM treeshot.examples WHERE question = 'Which?'
            UNION SELECT 'document fingerprint: ' || name || ' ' || fingerprint FROM treeshot.documents
                WHERE name ~ '(md|txt)$'
            UNION SELECT 'packed vectors: ' || encode(vectors, 'hex') || ' stamp ' || stamp
                FROM treeshot.embeddings JOIN treeshot.examples ON key = example WHERE question = 'Which?'
            UNION SELECT 'scanned page marker: ' || surroundings FROM treeshot.passages WHERE image IS NOT NULL
            UNION SELECT 'predicate: ' || predicate FROM treeshot.triples""",
    }
    for section, sql in queries.items():
        surface[section] |= {entry.replace(str(Path.cwd()), "DIRECTORY") for entry in query_database(sql)}


# The Python API


def record_python_api(client):
    record_members("Treeshot", client)
    example_id = client.add(id="python", image=create_image_url(60), question=IMAGE_QUESTION, answer="rust")
    record_members("Example", client.correct(example_id, answer="mildew", collection="default"))
    client.delete(example_id, collection="default")
    augmented = client.augment(
        create_messages(),
        model="mock",
        collection="default",
        rerank="probe",
        shots=2,
        shot_format="answers",
        sources=["examples", "probe"],
        deadline_ms=600_000,
    )
    assert not augmented.fallbacks, augmented.fallbacks
    record_members("Augmented", augmented)
    record_members("Evidence", augmented.evidence[0])
    record_members("Reference", augmented.citations[0])
    methods = attrgetter("augment", "aaugment", "add", "correct", "get", "examples", "delete")(client)
    for function in (api.Treeshot, Evidence, Citation, *methods):
        record_parameters(function)


# The proxy


def send_request(client, method, path, section=None, **options):
    response = client.request(method, path, **options)
    surface["routes"].add(f"{method} {path} -> {response.status_code}")
    surface["response headers"] |= {
        name for name in response.headers if re.match("x-treeshot|server-t", name)
    }
    if section:
        record_keys(section, response.json())
    return response


def record_explanations(client):
    for name in "off", "mcts", "rcts", "utility":
        body = {"messages": create_messages()}
        explanation = send_request(
            client, "POST", "/treeshot/explain", json=body, headers={"x-treeshot-rerank": name}
        ).json()
        record_explanation(name, explanation)
    for name in "vector", "graph", "web", "hmrag", "kbqa":
        body = {"messages": [{"role": "user", "content": TEXT_QUESTION}]}
        response = client.post("/treeshot/explain", json=body, headers={"x-treeshot-sources": name})
        record_explanation(name, response.json())


def record_explanation(plugin_name, explanation):
    assert not explanation["fallbacks"], (plugin_name, explanation["fallbacks"])
    specific = {key: explanation[key] for key in ("search", "workings")}
    record_keys("/treeshot/explain, by plugin", {plugin_name: specific})
    record_keys("/treeshot/explain", explanation | dict.fromkeys([*specific, "request"]))


def record_stored_shot_format(client):
    """`record_proxy` stores this default by SQL, because `treeshot defaults` has no flag for it."""
    body = {"messages": create_messages()}
    default, quoted, answers = (
        client.post("/treeshot/explain", json=body, headers={"x-treeshot-shot-format": name}).json()[
            "request"
        ]
        for name in ("", "quoted", "answers")
    )
    if default == quoted != answers:
        surface["stored values"].add("collection default: shot_format = 'quoted'")


def record_examples_api(client):
    example = {"id": "http", "image": create_image_url(70), "question": IMAGE_QUESTION, "answer": "rust"}
    for method, path, body in [
        ("POST", "/treeshot/examples", example),
        ("GET", "/treeshot/examples?limit=1&after=e0&search=leaf&collection=default", None),
        ("GET", "/treeshot/examples/http?images=full", None),
        ("PATCH", "/treeshot/examples/http", {"answer": "mildew"}),
    ]:
        send_request(client, method, path, f"{method} {path.partition('?')[0]}", json=body)
    send_request(client, "DELETE", "/treeshot/examples/http")
    send_request(client, "GET", "/treeshot/examples/unknown", "error response")


def record_relay(client):
    path = "/v1/chat/completions"
    body = {"model": "mock", "messages": create_messages()}
    response = send_request(client, "POST", path, json=body, headers={"x-treeshot-sources": "examples,probe"})
    record_keys("X-Treeshot-Citations", json.loads(response.headers["x-treeshot-citations"]))
    send_request(client, "POST", "/v1/responses", json={"model": "mock", "input": "Hello"})
    response = send_request(client, "POST", path, json=body, headers={"x-treeshot-collection": "unknown"})
    stage = response.headers.get("x-treeshot-fallback", "").partition(":")[0]
    surface["request headers"].add(f"x-treeshot-collection: unknown -> fallback stage {stage}")
    # An option that the proxy does not read would give status 200.
    for name in "rerank", "shots", "shot-format", "sources", "deadline-ms":
        status = client.post(path, json=body, headers={f"x-treeshot-{name}": "invalid"}).status_code
        surface["request headers"].add(f"x-treeshot-{name}: invalid -> {status}")
    suffix = "mock@treeshot:rerank=off,shots=1,shot-format=answers,collection=default,sources=examples+vector"
    response = client.post(path, json=body | {"model": suffix})
    shot_count = len(response.headers["x-treeshot-examples"].split(","))
    surface["request headers"].add(f"model {suffix} -> {shot_count} shot")
    response = client.post(
        path, json=body, headers={"authorization": "Bearer other", "x-treeshot-key": API_KEY}
    )
    surface["request headers"].add(f"x-treeshot-key: valid -> {response.status_code}")


def record_routes(port, stopped):
    headers = {"authorization": f"Bearer {API_KEY}"}
    with httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=None, trust_env=False
    ) as client:
        while not is_ready(client):
            if stopped.is_set():
                return
            time.sleep(0.1)
        try:
            record_explanations(client)
            record_stored_shot_format(client)
            record_relay(client)
            record_examples_api(client)
            for path in "/health", "/ready", "/ui/session":
                send_request(client, "GET", path, f"GET {path}")
            for path in "/ui", "/v1/models":
                send_request(client, "GET", path)
            for family in text_string_to_metric_families(send_request(client, "GET", "/metrics").text):
                surface["metrics"] |= {
                    f"{sample.name}{{{','.join(sorted(sample.labels))}}} {family.type}"
                    for sample in family.samples
                    if sample.name.startswith("treeshot") and not sample.name.endswith("_created")
                }
        finally:
            os.kill(os.getpid(), signal.SIGINT)


def is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/ready").is_success
    return False


def record_proxy():
    """Run `treeshot serve` in the main thread until `record_routes` sends SIGINT."""
    query_database("UPDATE treeshot.collections SET defaults = jsonb_build_object('shot_format', 'quoted')")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    stopped = threading.Event()
    with ThreadPoolExecutor() as executor, redirect_stderr(io.StringIO()) as log:
        future = executor.submit(record_routes, port, stopped)
        try:
            app(["serve", "--port", str(port)], standalone_mode=False)
        finally:
            stopped.set()
        future.result()
    for line in log.getvalue().splitlines():
        if '"treeshot.requests"' in line:
            record_keys("request log line", json.loads(line))


def collect_surface(directory):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockServer)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for name in [name for name in os.environ if name.startswith("TREESHOT_")]:
        del os.environ[name]
    os.environ.update(
        TREESHOT_DATA_DIR=f"{directory}/data",
        TREESHOT_TARGET=url,
        TREESHOT_SCORER=url,
        TREESHOT_WEB__SEARXNG_URL=url,
        TREESHOT_ALLOWED_SOURCES="vector,graph,web,hmrag,kbqa,probe",
        TREESHOT_API_KEY=API_KEY,
        TREESHOT_FLOOR="false",
        TREESHOT_MCTS__SURE="2",  # always search
        TREESHOT_KBQA__FLOOR="-100",  # the mock scorer gives every path a gain of 0
        TREESHOT_DEADLINE_MS="600000",
        TREESHOT_RETRIEVAL_TIMEOUT_MS="600000",
        TREESHOT_SPARQL__TIMEOUT_S="600",
    )
    TransformerEncoder.encode = encode_problems
    write_input_files()
    sys.path.append(f"{directory}/site")
    record_imports()
    record_commands(typer.main.get_command(app))
    with api.Treeshot() as client:
        with suppress(api.TreeshotError):
            client.get(
                "unknown"
            )  # while a client is connected, commands do not restart the embedded Postgres
        query_database("ALTER SYSTEM SET fsync = off")
        query_database("SELECT pg_reload_conf()")
        build_knowledge_base()
        record_python_api(client)
        record_proxy()
        run_reporting_commands()
        record_database()
        run_deleting_commands()


def update_file(path):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory, chdir(directory):
        collect_surface(directory)
    for section, entries in (json.loads(path.read_text()) if path.exists() else {}).items():
        surface[section].update(entries)
    sections = {section: sorted(surface[section]) for section in sorted(surface, key=str.lower)}
    path.write_text(json.dumps(sections, indent=2) + "\n")


if __name__ == "__main__":
    update_file(
        Path(sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("public_surface.json")).resolve()
    )
