import asyncio
import json

import pytest
from typer.testing import CliRunner

from tests.support import harness
from tests.support.fakes import ColourEncoder, ScriptedModel
from tests.support.model_servers import build_error_response, create_seed_echo_model, run_chat_server
from treeshot import runtime
from treeshot.cli import app
from treeshot.cli.doctor import diagnostics
from treeshot.settings import Settings


def create_vision_model():
    return ScriptedModel(lambda prompt, _: "".join(image.digest for image in prompt[-1].images))


async def run_checks(encoder=None, **settings):
    async with runtime.Runtime(Settings(**settings), encoder=encoder or ColourEncoder()) as started_runtime:
        checks = {check.name: check async for check in diagnostics.run_checks(started_runtime)}
    assert all(bool(check.fix) == (check.status != "ok") for check in checks.values())
    return checks


def get_problem_statuses(checks):
    return {name: check.status for name, check in checks.items() if check.status != "ok"}


@pytest.mark.model
async def test_scorer_checks_real_model_all_pass(smolvlm):
    checks = [check async for check in diagnostics.check_scorer("scorer", smolvlm)]
    assert [check.status for check in checks] == ["ok"] * 4
    assert checks[2].found == "next-token and given-text"


async def test_doctor_text_only_scorer_fails_and_missing_features_warn(database_url, serve):
    harness.populate_collection(database_url)
    text_only_server = await serve(create_seed_echo_model())
    single_message_server = await serve(rejects=lambda body: len(body["messages"]) > 1)
    checks = await run_checks(
        database=database_url, target=single_message_server.url, scorer=text_only_server.url
    )
    assert get_problem_statuses(checks) == {
        "target": "warning",
        "scorer sees images": "failed",
        "scorer log-probabilities": "warning",
        "scorer prefix cache": "warning",
    }
    assert checks["scorer log-probabilities"].found.startswith("next-token; none for given text")


async def test_doctor_services_down_reports_failures_without_password():
    async with run_chat_server() as stopped_server:
        authority = f"me:hunter2@127.0.0.1:{stopped_server.port}"
    checks = await run_checks(
        database=f"postgresql://{authority}/db", target=f"http://{authority}", scorer=f"http://{authority}"
    )
    assert get_problem_statuses(checks) == dict.fromkeys(("database", "target", "scorer"), "failed")
    assert "hunter2" not in str(checks)


async def test_doctor_schema_or_encoder_mismatch_is_reported(postgres, database_url, sql, serve):
    urls = dict.fromkeys(("target", "scorer"), (await serve(create_vision_model())).url)
    assert (await run_checks(database=database_url, **urls))["collection"].status == "warning"
    harness.populate_collection(database_url)
    changed = (await run_checks(ColourEncoder("newer"), database=database_url, **urls))["collection"]
    assert changed.status == "failed" and "kb embed" in changed.fix
    sql("UPDATE treeshot.schema_migrations SET name = '9999_future' WHERE name LIKE '0001%'")
    assert (await run_checks(database=database_url, **urls))["migrations"].status == "failed"
    with postgres.create_database("template0") as empty_database_url:
        for _ in range(2):  # the check does not apply migrations
            assert (await run_checks(database=empty_database_url, **urls))["migrations"].status == "warning"


@pytest.mark.parametrize(("model", "code"), [(create_vision_model, 0), (create_seed_echo_model, 1)])
async def test_doctor_command_json_or_text_exit_code_matches_result(
    database_url, serve, monkeypatch, model, code
):
    monkeypatch.setattr(runtime, "TransformerEncoder", lambda *_: ColourEncoder())
    url = (await serve(model())).url
    command = ["doctor", "--database", database_url, "--target", url, "--scorer", url]
    as_json = await asyncio.to_thread(CliRunner().invoke, app, [*command, "--json"])
    as_text = await asyncio.to_thread(CliRunner().invoke, app, command)
    assert (as_json.exit_code, as_text.exit_code) == (code, code)
    assert json.loads(as_json.stdout)["ok"] == (not code)
    assert ("Serve a vision-language model" in as_text.stdout) == bool(code)


async def test_doctor_triples_only_collection_requires_no_embeddings(database_url, sql, serve):
    server = await serve(create_seed_echo_model())
    settings = {"database": database_url, "target": server.url, "scorer": server.url}
    sql("INSERT INTO treeshot.triples (subject, predicate, object) VALUES ('Ann', 'knows', 'Bo')")
    assert (await run_checks(**settings))["collection"].status == "ok"
    sql("INSERT INTO treeshot.examples (question, answer) VALUES ('Who?', 'Bo')")
    assert (await run_checks(**settings))["collection"].status == "failed"


async def test_doctor_server_error_shows_server_text(database_url, serve):
    async def reject(*_):
        return build_error_response(400, "tensor shape mismatch")

    server = await serve()
    server.handler = reject
    settings = {"target": server.url, "target_model": "m", "scorer": server.url}
    checks = await run_checks(database=database_url, **settings)
    assert checks["target"].found.endswith("HTTP 400: tensor shape mismatch")
    assert checks["scorer"].found.endswith("HTTP 400: tensor shape mismatch")
