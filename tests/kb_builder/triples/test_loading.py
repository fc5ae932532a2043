import csv
import io
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pyoxigraph
import pytest
from typer.testing import CliRunner

from treeshot.cli import app
from treeshot.errors import BadInput
from treeshot.graphs.types import GraphPath
from treeshot.kb_builder.readers import rdf, triple_tables
from treeshot.kb_builder.readers.source import ReadOptions
from treeshot.kb_builder.triples.loading import load_file, remove_file_triples
from treeshot.store import triples

EXPECTED = [("Ann", "lives in", "Paris, Texas"), ("Bo", "born", "1950")]
TABLES = {
    "bare.tsv": "Ann\tlives in\tParis, Texas\nBo\tborn\t1950\n",
    "titled.tsv": "My graph\t\t\n\n Ann \tlives in\tParis, Texas\t\r\n\t\t\n# a note\nBo\tborn\t1950",
    "header.csv": '\ufeffSubject,Predicate,Object\nAnn,lives in,"Paris, Texas"\nBo,born,1950\n',
    "reordered.csv": "Export\n\nid;tail;head;relation;note\n1;Paris, Texas;Ann;lives in;\n2;1950;Bo;born;x\n",
    "own.csv": "Person;Relation;Value\nAnn;lives in;Paris, Texas\nBo;born;1950\n",
    "sourced.csv": 'entity,attribute,value,source\nAnn,lives in,"Paris, Texas",x\nBo,born,1950,y\n',
    "labelled.csv": "# by Cy; in May; for Di; again\ns;p;o;label\nAnn;lives in;Paris, Texas;1\nBo;born;1950;0\n",
    "markdown.txt": "| s | p | o |\n|---|:---|---|\n| Ann | lives in | Paris, Texas |\n| Bo | born | 1950 |\n",
    "bars.txt": "Ann|lives in|Paris, Texas\nBo|born|1950\nAnn|Lives_In|paris,_texas\n",
}
TURTLE = r"""
@prefix : <http://example.org/> .
:ann :says "a \"quote\"\n\u0000and more"@en-GB, "" ; :age 30 ; :address [ :city :Paris ], [ :city :Rome ] .
"""


@pytest.fixture
def load_text(database, tmp_path):
    def load_text(name, text, *, remove=False, **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return (remove_file_triples if remove else load_file)(database, "default", tmp_path / name, **options)

    return load_text


@pytest.fixture
def list_triples(sql):
    return lambda: sql("SELECT subject, predicate, object FROM treeshot.triples ORDER BY 1, 2, 3")


def test_load_table_variants_are_idempotent_and_removable(load_text, list_triples, sql):
    for name, text in TABLES.items():
        assert (load_text(name, text).changed_count, list_triples()) == (2, EXPECTED), name
        reload_result = load_text(name, text)
        assert (reload_result.changed_count, reload_result.errors) == (0, [])
        assert load_text(name, text, remove=True).changed_count == 2
        assert sql("SELECT (SELECT count(*) FROM treeshot.terms), (SELECT count(*) FROM treeshot.names)") == [
            (0, 0)
        ]


def test_load_columns_option_selects_columns(load_text, list_triples):
    load_text("a.tsv", "Ann\tParis, Texas\tlives in\t0.9\n", columns=["1", "3", "2"])
    load_text("b.csv", "Wer,Was,Wie\nBo,1950,born\n", columns=["wer", "wie", "was"])
    assert list_triples() == EXPECTED


@pytest.mark.parametrize(
    ("header", "rows"),
    [("Wer,Wie,Was", 6), ("甲,关系,乙", 1), ("0,1,2", 2), ("subject_id,predicate_id,object_id", 2)],
)
def test_load_unknown_header_requires_columns(load_text, list_triples, header, rows):
    text = header + "".join(f"\nperson {index},lives in,town {index}" for index in range(rows))
    with pytest.raises(BadInput, match="seems to begin with a header"):
        load_text("a.csv", text)
    assert load_text("a.csv", text, columns=header.split(",")).changed_count == rows == len(list_triples())
    assert load_text("a.csv", text, columns=["1", "2", "3"]).changed_count == 1


def test_load_first_row_sharing_a_cell_is_not_a_header(load_text):
    rows = [
        "Ann,founded,Acme",
        *(f"person {index},lives in,town {index}" for index in range(300)),
        "Bo,works at,Acme",
    ]
    assert load_text("a.csv", "\n".join(rows)).changed_count == 302


def test_load_commas_in_every_row_are_not_the_delimiter(load_text, list_triples):
    load_text("a.txt", "a|tags|x,y,z\nb|tags|u,v,w\n")
    assert list_triples() == [("a", "tags", "x,y,z"), ("b", "tags", "u,v,w")]


def test_load_unquoted_file_keeps_quotation_marks(load_text, list_triples):
    assert not load_text("a.tsv", '"Weird Al" Yankovic\tplays\t12" single\nx\tname\t"Ex"@en\n').errors
    assert list_triples() == [('"Weird Al" Yankovic', "plays", '12" single'), ("x", "name", "Ex")]


def test_reader_random_cells_and_delimiter_round_trip(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        generate_cell = lambda: "x" + "".join(rng.choices('ab,;|" \né', k=rng.randrange(4))) + "y"  # noqa: E731
        rows = [(generate_cell(), generate_cell(), generate_cell()) for _ in range(8)]
        text = io.StringIO()
        header = [["subject", "predicate", "object"]] * rng.randrange(2)
        csv.writer(text, delimiter=rng.choice("\t,;|")).writerows(header + rows)
        (tmp_path / "a.csv").write_bytes(text.getvalue().encode())
        assert list(triple_tables.create_triple_reader(tmp_path / "a.csv", ReadOptions(), [])()) == rows


def test_load_invalid_rows_are_reported_and_skipped(load_text):
    table = load_text("a.csv", "a,p,b\nc,p,\nd,p,e,f\n__,p,g\nh,p,#N/A\ni,p,j\n")
    assert ([error.place for error in table.errors], table.changed_count) == (
        [f"line {index}" for index in (2, 3, 4, 5)],
        2,
    )
    lines = load_text("a.nt", "<urn:a> <urn:p> <urn:b> .\n<urn:a> oops .\n# note\n<urn:a> <urn:p> _:c .\n")
    assert ([error.place for error in lines.errors], lines.changed_count) == (["line 2"], 2)


def test_load_unreadable_file_changes_nothing(load_text, list_triples):
    for name, text, message_pattern in [
        ("a.tsv", b"a\tp\tb\n" * 5000 + b"caf\xe9\tp\tb\n", "--encoding"),
        ("a.csv", "a,b,c,d\ne,f,g,h\n", "--columns"),
        ("a.ttl", "<urn:a> <urn:p> <urn:b> .\n:oops", "line 2"),
        ("b.ttl", b"<urn:a> <urn:p> 'caf\xe9' .", "--encoding"),
        ("a.nt", "", "no triples"),
        ("a.xml", "<a/>", r"\.ttl"),
    ]:
        with pytest.raises(BadInput, match=message_pattern):
            load_text(name, text)
    assert list_triples() == []


async def test_load_turtle_keeps_literals_and_scopes_blank_nodes(load_text, graph):
    assert [load_text("a.ttl", TURTLE).changed_count, load_text("a.ttl", TURTLE).changed_count] == [7, 0]
    assert (
        load_text("b.ttl", "<urn:bo> <urn:address> [ <http://example.org/city> <urn:Oslo> ] .").changed_count
        == 2
    )
    [ann] = await graph.link_entities("Where does Ann live?")
    address, age, says = await graph.extend_path(GraphPath(ann.node))
    assert [end.name for end in (await graph.extend_path(address))[0].end_nodes] == ["Paris", "Rome"]
    assert age.end_nodes[0].term == '"30"^^<http://www.w3.org/2001/XMLSchema#integer>'
    assert set((await graph.execute_query(says.sparql)).results) == set(says.end_nodes)
    assert {end.name for end in says.end_nodes} == {'a "quote"\nand more', ""}
    assert load_text("a.ttl", TURTLE, remove=True).changed_count == 7


def test_load_crlf_gives_same_multiline_literals(load_text):
    turtle = '<urn:a> <urn:p> """two\nlines""" .\n'
    assert [load_text("a.ttl", text).changed_count for text in (turtle, turtle.replace("\n", "\r\n"))] == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    "cell", ["1,85", "1,200.5", "25.05.1979", "1979/05/25", "25 May 1979", "May 25, 1979"]
)
def test_load_localized_number_or_date_is_reported(load_text, cell):
    supported_values = ["1.85", "1200", "1979-05-25", "Apollo 13", "10.0.0.1"]
    assert (
        load_text("a.tsv", "".join(f"a\tp\t{value}\n" for value in [*supported_values, cell])).untyped_object
        == cell
    )


def test_load_edited_file_adds_only_changed_blank_nodes(load_text):
    load_text("a.ttl", TURTLE)
    edited = TURTLE.replace(":ann ", ":bo :address [ :city :Oslo ] .\n:ann ").replace(":age 30", ":age 31")
    assert load_text("a.ttl", edited).changed_count == 3
    assert load_text("a.ttl", edited.replace(":Rome", ":Bonn")).changed_count == 2


def test_read_lines_relabeled_blank_nodes_give_same_graph(tmp_path):
    def read_triples(rows, label):
        nodes = [f"_:{label}{index}" for index in range(8)] + ["<urn:a>", "<urn:b>"]
        (tmp_path / "a.nt").write_text("".join(f"{nodes[s]} <urn:p> {nodes[o]} .\n" for s, o in rows))
        return list(rdf.read_ntriples(tmp_path / "a.nt", ReadOptions()))

    def canonicalize_graph(text):
        graph = pyoxigraph.Dataset(pyoxigraph.parse(text, pyoxigraph.RdfFormat.N_TRIPLES))
        graph.canonicalize(pyoxigraph.CanonicalizationAlgorithm.UNSTABLE)
        return set(graph)

    rng = random.Random(0)
    for _ in range(200):
        rows = [(rng.randrange(10), rng.randrange(10)) for _ in range(rng.randrange(1, 9))]
        parsed_triples = read_triples(rows, "x")
        assert parsed_triples == read_triples(rows, "y")
        text = re.sub(
            r"<blank:(\w+)/(\d+)/(\d+)>",
            r"_:\1_\2_\3",
            "".join(f"{' '.join(triple)} .\n" for triple in parsed_triples),
        )
        assert canonicalize_graph(text) == canonicalize_graph((tmp_path / "a.nt").read_text())


def test_add_triples_numeric_ids_join_in_any_order(add_triples, sql):
    assert [
        add_triples("1|knows|2"),
        add_triples("2|knows|3", "3|knows|1"),
        add_triples("1|knows|2", "3|age|40"),
    ] == [1, 2, 1]
    assert sql("SELECT name FROM treeshot.terms WHERE kind = 'value'") == [("40",)]


def test_triples_view_sql_writes_are_stored_once(sql, list_triples):
    for _ in range(2):
        sql("INSERT INTO treeshot.triples (subject, predicate, object) VALUES ('Ann', 'lives in', 'Oslo')")
        sql("""SELECT treeshot.store_triples('default', '[["Bo", "born", "1950"]]')""")
    sql("UPDATE treeshot.triples SET object = 'Paris, Texas' WHERE subject = 'Ann'")
    assert list_triples() == EXPECTED


def test_add_triples_concurrent_writers_create_no_duplicates(add_triples, database):
    rows = [f"n{index}|p|n{index + 1}" for index in range(50)]
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda index: add_triples(*rows[:: 1 if index % 2 else -1]), range(8))) == 50
    assert triples.get_graph_counts(database, "default") == triples.GraphCounts(50, 51, 1)


def test_triple_commands_json_output_reports_counts(database_url, tmp_path):
    def run_command(*arguments):
        result = CliRunner().invoke(app, ["kb", *map(str, arguments), "--database", database_url, "--json"])
        return result.exit_code, json.loads(result.stdout)

    (file := tmp_path / "a.tsv").write_text("a\tp\tb\na\tq\t3\nc\tp\td\nbroken\te\n")
    status, report = run_command("add-triples", file)
    assert (status, report["added"], report["failed"], report["entities"]) == (1, 3, 1, 4)
    assert run_command("remove-triples", "--subject", "a", "--object", "3")[1]["removed"] == 1
    unconfirmed = CliRunner().invoke(app, ["kb", "remove-triples", "--all", "--database", database_url])
    assert "add --yes" in str(unconfirmed.exception)
    assert run_command("remove-triples", "--all", "--yes") == (
        0,
        {"collection": "default", "removed": 2, "triples": 0},
    )
