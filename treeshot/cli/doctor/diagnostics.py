"""Check each component of a deployment, and suggest a fix for each failure."""

import asyncio
import io
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

import PIL.Image

from treeshot.errors import TreeshotError
from treeshot.images import Image, normalise
from treeshot.migrations import runner
from treeshot.models.contract import Model, ModelError, Sample, Sampling
from treeshot.models.remote.openai_compatible import OpenAICompatibleModel
from treeshot.runtime import Runtime
from treeshot.store import documents, examples, spaces, triples
from treeshot.store.collections import UnknownCollectionError
from treeshot.store.database import Database
from treeshot.types import Problem, Prompt, Turn

MODEL_TIMEOUT_SECONDS = 120
"""The timeout of each model call."""
LOGPROB_TOLERANCE = 0.1
"""The largest difference between log-probabilities that is attributed to rounding."""

_QUESTION = "What colour fills this picture? Answer in one word."


@dataclass(frozen=True, slots=True)
class CheckResult:
    name: str
    status: Literal["ok", "warning", "failed"]
    """A warning means that treeshot works with reduced functionality."""
    found: str
    fix: str = ""


async def run_checks(runtime: Runtime) -> AsyncIterator[CheckResult]:
    """Yield the result of each check, skipping checks that depend on a failed one."""
    for check in await asyncio.to_thread(_check_storage, runtime):
        yield check
    yield await asyncio.to_thread(_check_encoder, runtime)
    try:
        await runtime.models.warm_up()  # so that a download does not count against the timeout
    except ModelError as error:
        yield CheckResult("target", "failed", error.detail, _format_connection_advice("target"))
    else:
        yield await _check_target(runtime)
    async for check in check_scorer("scorer", runtime.models.scorer):
        yield check
    if runtime.settings.surrogate:
        async for check in check_scorer("surrogate", runtime.models.surrogate):
            yield check


def _check_storage(runtime: Runtime) -> list[CheckResult]:
    database = runtime.database
    try:
        with database.connect_unchecked() as connection:
            sql = "SELECT default_version FROM pg_available_extensions WHERE name = 'vector'"
            pgvector_row = connection.execute(sql).fetchone()
            major_version = connection.info.server_version // 10_000
            if pgvector_row is None:
                fix = "Install pgvector on the server; the pgvector/pgvector images have it."
                return [CheckResult("database", "failed", f"Postgres {major_version} has no pgvector", fix)]
            server_type = "embedded Postgres" if database.embedded_server else "Postgres"
            checks = [
                CheckResult(
                    "database", "ok", f"{server_type} {major_version} with pgvector {pgvector_row[0]}"
                ),
                _check_migrations(connection, embedded=bool(database.embedded_server)),
            ]
    except TreeshotError as error:
        fix = "Check that Postgres is running, and the host, user and password in --database."
        if database.embedded_server:
            fix = "Check that --data-dir is writable and has free space, or name a server with --database."
        return [CheckResult("database", "failed", str(error), fix)]
    return [*checks, _check_collection(runtime)] if checks[-1].status == "ok" else checks


def _check_migrations(connection: runner.MigrationConnection, *, embedded: bool) -> CheckResult:
    try:
        pending_files = runner.list_pending(connection)
    except TreeshotError as error:
        return CheckResult(
            "migrations", "failed", str(error), "Install the version of treeshot that last migrated it."
        )
    if not pending_files:
        return CheckResult("migrations", "ok", "all applied")
    message = f"not applied: {', '.join(file.name for file in pending_files)}"
    fix = "Run `treeshot migrate`."
    if embedded or runner.is_uninitialized(connection):
        return CheckResult("migrations", "warning", f"{message}; the first use applies them", fix)
    return CheckResult("migrations", "failed", message, fix)


def _check_collection(runtime: Runtime) -> CheckResult:
    name = runtime.settings.collection
    try:
        if _has_only_triples(runtime.database, name):
            return CheckResult("collection", "ok", f"{name!r} has only triples, which need no embedding")
        runtime.index.get_space_by_name(name)
    except UnknownCollectionError:
        fix = "Run `treeshot kb import PATH`, or name another with --collection."
        return CheckResult(
            "collection", "warning", f"no collection is named {name!r}, so requests get no shots", fix
        )
    except TreeshotError as error:
        fix = "Run `treeshot kb embed`, or set the encoder back to the one that the collection has."
        return CheckResult("collection", "failed", str(error), fix)
    return CheckResult("collection", "ok", f"{name!r} is embedded with this encoder")


def _has_only_triples(database: Database, name: str) -> bool:
    has_other_content = (
        examples.count_examples(database, name) or documents.get_document_counts(database, name)["passages"]
    )
    return (
        not (has_other_content or spaces.get_state(database, name).spaces)
        and triples.get_triple_count(database, name) > 0
    )


def _check_encoder(runtime: Runtime) -> CheckResult:
    fix = "Check encoder.image, encoder.text and device, and that the model hub can be reached."
    try:
        red, blue = runtime.encoder.encode(
            [Problem(_QUESTION, (_create_solid_image(colour),)) for colour in ("red", "blue")]
        )
    except TreeshotError as error:
        return CheckResult("encoder", "failed", str(error), fix)
    if not red.image.pooled @ blue.image.pooled < 0.9999:
        return CheckResult(
            "encoder",
            "failed",
            f"{runtime.encoder.name} returns the same vector for two different images",
            fix,
        )
    return CheckResult("encoder", "ok", f"{runtime.encoder.name}, {len(red.get_pooled_vector())} dimensions")


async def _check_target(runtime: Runtime) -> CheckResult:
    model = runtime.models.target
    try:
        if isinstance(model, OpenAICompatibleModel) and not runtime.settings.target_model:
            identity = await asyncio.wait_for(model.server.identify_server(), MODEL_TIMEOUT_SECONDS)
            if identity.kind == "other" and len(identity.models) > 1:
                message = f"it lists {len(identity.models)} models, and none was tried"
                return CheckResult(
                    "target", "warning", message, "Name the one that clients use with --target-model."
                )
        await _sample_reply(model, _build_colour_prompt("red"), 1)
    except (ModelError, TimeoutError) as error:
        return CheckResult("target", "failed", _describe_error(error), _format_connection_advice("target"))
    try:
        await _sample_reply(
            model,
            (*_build_colour_prompt("red"), Turn("assistant", ("Red.",)), *_build_colour_prompt("blue")),
            1,
        )
    except (ModelError, TimeoutError) as error:
        fix = "Raise the server's limit on images per request (vLLM: --limit-mm-per-prompt)."
        return CheckResult(
            "target", "warning", f"{model.name} takes one image but not two: {_describe_error(error)}", fix
        )
    return CheckResult("target", "ok", f"{model.name} answers, and takes several images")


async def check_scorer(role: str, model: Model) -> AsyncIterator[CheckResult]:
    try:
        text_sample = await _sample_reply(model, (Turn("user", ("Name a colour.",)),), 1, top_logprobs=5)
        yield CheckResult(role, "ok", f"{model.name} answers")
        vision_check = await _check_vision(role, model)
        yield vision_check
        yield await _check_logprobs(role, model, text_sample)
        yield await _check_prefix_cache(
            role, model, (_create_solid_image("red"),) if vision_check.status == "ok" else ()
        )
    except (ModelError, TimeoutError) as error:
        yield CheckResult(role, "failed", _describe_error(error), _format_connection_advice(role))


async def _check_vision(role: str, model: Model) -> CheckResult:
    name = f"{role} sees images"
    fix = f"Serve a vision-language model, or use `--{role} embedded`."
    try:
        red, blue = [
            await _sample_reply(model, _build_colour_prompt(colour), 8, top_logprobs=5)
            for colour in ("red", "blue")
        ]
    except ModelError as error:
        return CheckResult(name, "failed", error.detail, fix)
    if red.text != blue.text:
        return CheckResult(
            name,
            "ok",
            f"responses: {red.text.strip()!r} for a red image, {blue.text.strip()!r} for a blue image",
        )
    logprob_difference = sum(
        abs(red_token.logprob - blue_token.logprob)
        for red_token, blue_token in zip(red.tokens, blue.tokens, strict=False)
    )
    if logprob_difference > LOGPROB_TOLERANCE:
        return CheckResult(
            name,
            "ok",
            f"a different image changes the response's log-probability by {logprob_difference:.2f}",
        )
    return CheckResult(
        name, "failed", "a red image and a blue image get the same response and log-probability", fix
    )


async def _check_logprobs(role: str, model: Model, text_sample: Sample) -> CheckResult:
    supported = ["next-token"] if text_sample.tokens else []
    missing = (
        []
        if text_sample.tokens
        else ["no next-token log-probabilities, which `utility` requires and which improve `mcts`"]
    )
    try:
        await asyncio.wait_for(model.logprob(_build_colour_prompt("red"), "Red."), MODEL_TIMEOUT_SECONDS)
        supported.append("given-text")
    except ModelError as error:
        missing.append(f"none for given text ({error.detail})")
    name = f"{role} log-probabilities"
    message = "; ".join(filter(None, [" and ".join(supported), *missing]))
    if missing:
        return CheckResult(
            name, "warning", message, f"For both kinds use SGLang, vLLM or `--{role} embedded`."
        )
    return CheckResult(name, "ok", message)


async def _check_prefix_cache(role: str, model: Model, images: tuple[Image, ...]) -> CheckResult:
    """Send two prompts that differ only at the end. The prefix is random, so no earlier run has cached it."""
    prefix: tuple[str | Image, ...]
    prefix = f"Case {uuid.uuid4().hex[:8]}.", *images, "Look closely before you answer. " * 20
    for suffix in ("Is it red?", "Could it be blue?"):
        result = await asyncio.wait_for(
            model.sample((Turn("user", (*prefix, suffix)),), Sampling(1)), MODEL_TIMEOUT_SECONDS
        )
    name = f"{role} prefix cache"
    usage = result.usage
    message = f"{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens were reported as cached"
    if usage.cached_tokens > usage.prompt_tokens / 2:
        return CheckResult(name, "ok", message)
    fix = (
        "SGLang reports hits only with --enable-cache-report, and caches nothing for a model that runs on its"
        " Transformers fallback. vLLM needs --enable-prompt-tokens-details. Embedded: raise prefix_cache_mb."
    )
    return CheckResult(name, "warning", message, fix)


async def _sample_reply(model: Model, prompt: Prompt, max_tokens: int, top_logprobs: int = 0) -> Sample:
    result = await asyncio.wait_for(
        model.sample(prompt, Sampling(max_tokens, top_logprobs=top_logprobs)), MODEL_TIMEOUT_SECONDS
    )
    return result.value[0]


def _build_colour_prompt(colour: str) -> Prompt:
    return (Turn("user", (_create_solid_image(colour), _QUESTION)),)


def _create_solid_image(colour: str) -> Image:
    buffer = io.BytesIO()
    PIL.Image.new("RGB", (224, 224), colour).save(buffer, "PNG")
    return normalise(buffer.getvalue())


def _describe_error(error: Exception) -> str:
    """Return a message with the server's error text, which is safe because no prompt contains user data."""
    return (
        error.detail
        if isinstance(error, ModelError)
        else f"no response within {MODEL_TIMEOUT_SECONDS} seconds"
    )


def _format_connection_advice(role: str) -> str:
    return (
        f"Check that the server is up, and the settings {role}, {role}_model and {role}_api_key."
        " For the embedded model check --embedded-model, and that the model hub can be reached."
    )
