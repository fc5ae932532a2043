"""Compare the embedded model with plain Transformers on tiny models. Runs on a GPU if there is one."""

import asyncio
import io
import re
import threading
from contextlib import aclosing

import numpy as np
import PIL.Image
import pytest
import torch

from tests.support import tiny_models
from treeshot.images import normalise
from treeshot.models import kernels
from treeshot.models.contract import ModelError, ModelUnavailable, Sampling, get_next_token_logprobs
from treeshot.models.embedded import EmbeddedModel, engine, packing, scheduler, vision, weights
from treeshot.settings.models import ModelSettings
from treeshot.types import Turn

HAS_GPU = torch.cuda.is_available()
BFLOAT16_TOLERANCE = 0.15  # bfloat16 has three significant digits
TOLERANCE, PRECISION = (BFLOAT16_TOLERANCE, "auto") if HAS_GPU else (1e-3, "float32")


def create_noise_image(seed, size=(300, 200)):
    output = io.BytesIO()
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    PIL.Image.fromarray(blocks).resize(size).save(output, "PNG")
    return normalise(output.getvalue())


def build_prompt(*parts):
    return (Turn("user", parts),)


def build_few_shot_prompt(query_image):
    shot = (
        *build_prompt("Some words first. " * 11, create_noise_image(1), "What?"),
        Turn("assistant", ("This.",)),
    )
    return *shot, *build_prompt(create_noise_image(2, (120, 400)), query_image, "And here?")


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a loaded machine, thread synchronisation dominates the run time
    yield {
        name: tiny_models.save_model(name, tmp_path_factory.mktemp(name))
        for name in tiny_models.ARCHITECTURES
    }
    torch.set_num_threads(threads)


@pytest.fixture
async def create_model(model_paths):
    models = []

    def create_model(architecture="idefics3", **settings):
        defaults = {"embedded_model": model_paths[architecture], "precision": PRECISION}
        models.append(EmbeddedModel(ModelSettings(**defaults | settings)))
        return models[-1]

    yield create_model
    for model in models:
        await model.aclose()


@pytest.fixture
def encoded_images(monkeypatch):
    """The images that went through the vision tower."""
    images = []
    encode = vision.VisionEncoder._encode_image
    monkeypatch.setattr(
        vision.VisionEncoder, "_encode_image", lambda self, image: images.append(image) or encode(self, image)
    )
    return images


class ForwardGate:
    """Blocks each forward pass until it is released, and records the shapes in each batch."""

    def __init__(self, monkeypatch):
        self.batches = []
        self._semaphore = threading.Semaphore(0)
        self._loop = asyncio.get_running_loop()
        self.reached = asyncio.Event()
        forward = engine.InferenceEngine.forward

        def gated_forward(instance, requests):
            self.batches.append([tuple(request.ids.shape) for request in requests])
            self._loop.call_soon_threadsafe(self.reached.set)
            self._semaphore.acquire(timeout=60)
            return forward(instance, requests)

        monkeypatch.setattr(engine.InferenceEngine, "forward", gated_forward)

    def release_passes(self, count=100_000):
        self._semaphore.release(count)


class ReferenceModel:
    """The reference implementation: the documented Transformers API, with no cache."""

    def __init__(self, directory, precision=PRECISION):
        loaded = weights.load_model(ModelSettings(embedded_model=directory, precision=precision))
        self.model = loaded.model
        self.processor = loaded.processor

    def build_inputs(self, prompt, reply=""):
        def format_part(part):
            return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}

        messages = [{"role": turn.role, "content": list(map(format_part, turn.parts))} for turn in prompt]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True) + reply
        images = [image.open_pixels() for turn in prompt for image in turn.images] or None
        return self.processor(text=text, images=images, return_tensors="pt").to(self.model.device)

    @torch.inference_mode()
    def compute_logprobs(self, prompt, reply):
        inputs = self.build_inputs(prompt, reply)
        count = len(reply.encode())
        rows = self.model(**inputs).logits[0, -count - 1 : -1].float().log_softmax(-1)
        return rows[range(count), inputs["input_ids"][0, -count:]].tolist()

    def generate_greedy(self, prompt, tokens):
        inputs = self.build_inputs(prompt)
        output = self.model.generate(
            **inputs, max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        text = self.processor.decode(
            output.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        return text, [row.float().log_softmax(-1).max().item() for row in output.logits]


@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
async def test_logprob_any_cache_state_matches_reference(create_model, model_paths, architecture):
    model = create_model(architecture)
    reference = ReferenceModel(model_paths[architecture])
    cached = []
    scores = []
    for prompt in (
        build_few_shot_prompt(create_noise_image(3)),
        build_few_shot_prompt(create_noise_image(4)),
        build_few_shot_prompt(create_noise_image(3)),
        build_prompt("No image."),
    ):
        reply = await model.logprob(prompt, "A réply.")
        assert reply.value == pytest.approx(reference.compute_logprobs(prompt, " A réply."), abs=TOLERANCE)
        assert reply.usage.prompt_tokens == reference.build_inputs(prompt, " A réply.")["input_ids"].shape[1]
        cached.append(reply.usage.cached_tokens)
        scores.append(reply.value)
    assert cached[0] == 0 and 250 < cached[1] < cached[2]
    assert scores[0] != pytest.approx(scores[1], abs=TOLERANCE)


@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
async def test_logprob_bfloat16_is_close_to_float32(create_model, model_paths, architecture, monkeypatch):
    monkeypatch.setattr(weights, "_select_fastest_dtype", lambda device: torch.bfloat16)
    model = create_model(architecture, precision="auto")
    reference = ReferenceModel(model_paths[architecture])
    for prompt in build_few_shot_prompt(create_noise_image(3)), build_few_shot_prompt(create_noise_image(4)):
        scores = (await model.logprob(prompt, "A réply.")).value
        expected = reference.compute_logprobs(prompt, " A réply.")
        assert scores == pytest.approx(expected, abs=2 * BFLOAT16_TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("query_length", "causal"), [(1, True), (5, True), (40, True), (70, True), (70, False)]
)
def test_attend_grouped_heads_matches_definition(dtype, query_length, causal):
    generator = torch.Generator().manual_seed(query_length)
    query, key, value = (
        torch.randn(2, *shape, 8, generator=generator) for shape in [(6, query_length), (2, 70), (2, 70)]
    )
    scores = 0.3 * query @ key.repeat_interleave(3, 1).mT
    scores.masked_fill_(torch.ones(query_length, 70).triu(71 - query_length).bool() & causal, -torch.inf)
    actual = kernels.compute_attention(query.to(dtype), key.to(dtype), value.to(dtype), 0.3, causal=causal)
    assert torch.allclose(actual.float(), scores.softmax(-1) @ value.repeat_interleave(3, 1), atol=0.03)


@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
async def test_sample_greedy_batch_matches_reference(create_model, model_paths, architecture):
    # In bfloat16, rounding can change the most probable token, after which the sequences diverge.
    model = create_model(architecture, precision="float32")
    prompt = build_few_shot_prompt(create_noise_image(3))
    await model.sample(build_few_shot_prompt(create_noise_image(4)), Sampling(1))
    tokens = 12
    text, logprobs = ReferenceModel(model_paths[architecture], "float32").generate_greedy(prompt, tokens)
    for sample in (await model.sample(prompt, Sampling(tokens, n=3, top_logprobs=1))).value:
        assert [token.logprob for token in sample.tokens] == pytest.approx(logprobs, abs=TOLERANCE)
        assert sample.text == text


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_vl"])
async def test_sample_sequences_stop_early_others_match_reference(create_model, model_paths, architecture):
    model = create_model(architecture)
    reference = ReferenceModel(model_paths[architecture])
    prompt = build_prompt(create_noise_image(1), "Go")
    await model.warm_up()
    printable = set(reference.processor.tokenizer.encode("".join(map(chr, range(48, 123)))))
    model._get_engine()._decoder.stop_token_ids = set(range(300)) - printable
    samples = (await model.sample(prompt, Sampling(6, n=40, temperature=3, seed=1, top_logprobs=1))).value
    assert len({len(sample.tokens) for sample in samples}) > 2
    for sample in filter(lambda sample: len(sample.text) > 1, samples):
        actual = [token.logprob for token in sample.tokens[: len(sample.text)]]
        assert actual == pytest.approx(
            reference.compute_logprobs(prompt, sample.text), abs=TOLERANCE
        )  # not scaled by the temperature


async def test_sample_multiple_sequences_share_prefill_and_decode_steps(create_model, monkeypatch):
    gate = ForwardGate(monkeypatch)
    gate.release_passes()
    reply = await create_model().sample(build_prompt("Go"), Sampling(3, n=5))
    assert gate.batches == [[(1, reply.usage.prompt_tokens)], [(5, 1)], [(5, 1)]]
    assert (reply.usage.requests, reply.usage.generated_tokens) == (1, 15)


@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
async def test_scheduler_concurrent_calls_are_batched_and_match_reference(
    create_model, model_paths, monkeypatch, architecture
):
    model = create_model(architecture, precision="float32")
    reference = ReferenceModel(model_paths[architecture], "float32")
    gate = ForwardGate(monkeypatch)
    prompts = [
        build_prompt("Words alone."),
        build_prompt(create_noise_image(5), "An image."),
        build_few_shot_prompt(create_noise_image(3)),
        build_few_shot_prompt(create_noise_image(4)),
    ]
    calls = asyncio.gather(
        *(model.sample(prompt, Sampling(6, n=2, top_logprobs=1)) for prompt in prompts),
        *(model.logprob(prompt, "Yes.") for prompt in prompts),
    )
    await gate.reached.wait()
    gate.release_passes()
    replies = await calls
    for prompt, sampled, scored in zip(prompts, replies[:4], replies[4:], strict=True):
        actual = [token.logprob for token in sampled.value[1].tokens]
        assert actual == pytest.approx(reference.generate_greedy(prompt, 6)[1], abs=TOLERANCE)
        assert scored.value == pytest.approx(reference.compute_logprobs(prompt, " Yes."), abs=TOLERANCE)
    assert max(map(len, gate.batches)) >= 3
    assert replies[3].usage.cached_tokens > 250  # it waited for the shared prefix to be cached


async def test_scheduler_over_token_capacity_queues_calls(create_model, monkeypatch):
    model = create_model(batch_tokens=200)
    gate = ForwardGate(monkeypatch)
    calls = asyncio.gather(*(model.sample(build_prompt(str(i)), Sampling(40)) for i in range(8)))
    await gate.reached.wait()
    gate.release_passes()
    await calls
    assert max(map(len, gate.batches)) == 3


async def test_sample_regex_constrains_output_and_invalid_regex_fails_only_its_call(create_model):
    model = create_model()
    regex = r"(red|grün|蓝色): [0-9]{1,3}"
    valid_reply, invalid_reply = await asyncio.gather(
        *(
            model.sample(build_prompt("Go"), Sampling(30, n=12, temperature=2, seed=1, regex=pattern))
            for pattern in (regex, "(")
        ),
        return_exceptions=True,
    )
    assert all(
        re.fullmatch(regex, sample.text.strip()) and not sample.truncated for sample in valid_reply.value
    )
    assert len({sample.text for sample in valid_reply.value}) > 3
    assert isinstance(invalid_reply, ModelError)


async def test_sample_json_schema_constrains_output_and_invalid_schema_raises(create_model):
    model = create_model()
    schema = '{"type": "object", "properties": {"a": {"enum": ["x", 1]}}, '
    schema += '"required": ["a"], "additionalProperties": false}'
    reply = await model.sample(
        build_prompt("Go"), Sampling(30, n=8, temperature=2, seed=1, json_schema=schema)
    )
    assert {sample.text.strip() for sample in reply.value} == {'{"a": "x"}', '{"a": 1}'}
    with pytest.raises(ModelError, match="JSON Schema"):
        await model.sample(build_prompt("Go"), Sampling(30, json_schema='{"$ref": "#/missing"}'))


@pytest.mark.parametrize("failing_layer", [0, 1])
async def test_scheduler_one_prompt_fails_forward_pass_other_calls_succeed(
    create_model, model_paths, monkeypatch, failing_layer
):
    reference = ReferenceModel(model_paths["idefics3"], "float32")
    [faulty_token] = reference.processor.tokenizer.encode("~")
    attend_packed = packing._attend_packed
    failed_batch_sizes = []

    def attend_or_fail(module, *arguments, requests, **keywords):
        output = attend_packed(module, *arguments, requests=requests, **keywords)  # extends the KV caches
        prefills = [request.ids for request in requests if request.ids.shape[1] > 1]
        if module.layer_idx == failing_layer and any(faulty_token in ids for ids in prefills):
            failed_batch_sizes.append(len(requests))
            raise RuntimeError("out of memory")
        return output

    monkeypatch.setattr(packing, "_attend_packed", attend_or_fail)
    monkeypatch.setattr(scheduler, "_ITERATION_BUDGET_SECONDS", 600)
    model = create_model(precision="float32")
    gate = ForwardGate(monkeypatch)
    decoding = asyncio.create_task(model.sample(build_prompt("Go"), Sampling(12, top_logprobs=1)))
    await gate.reached.wait()
    calls = asyncio.gather(
        decoding,
        model.logprob(build_prompt("~"), "Yes."),
        model.logprob(build_prompt("Hi"), "Yes."),
        return_exceptions=True,
    )
    await asyncio.sleep(0)
    gate.release_passes()
    sampled, failed, scored = await calls
    assert isinstance(failed, RuntimeError)
    assert len(failed_batch_sizes) == 2 and failed_batch_sizes[0] > 1
    assert scored.value == pytest.approx(
        reference.compute_logprobs(build_prompt("Hi"), " Yes."), abs=TOLERANCE
    )
    actual = [token.logprob for token in sampled.value[0].tokens]
    assert actual == pytest.approx(reference.generate_greedy(build_prompt("Go"), 12)[1], abs=TOLERANCE)


async def test_aclose_call_in_progress_raises_unavailable(create_model, monkeypatch):
    model = create_model()
    gate = ForwardGate(monkeypatch)
    call = asyncio.create_task(model.sample(build_prompt("Go"), Sampling(400)))
    await gate.reached.wait()
    closing = asyncio.create_task(model.aclose())
    await asyncio.sleep(0)
    gate.release_passes()
    await closing
    with pytest.raises(ModelUnavailable, match="shut down"):
        await call


async def test_sample_seed_is_reproducible_and_tiny_top_p_is_greedy(create_model):
    model = create_model(precision="float32")  # in bfloat16, the most probable tokens can tie

    async def sample_texts(**sampling):
        return [s.text for s in (await model.sample(build_prompt("Go"), Sampling(8, n=4, **sampling))).value]

    await sample_texts()
    assert await sample_texts(temperature=1, seed=-1) == await sample_texts(temperature=1, seed=-1)
    assert await sample_texts(temperature=1, seed=1) != await sample_texts(temperature=1, seed=2)
    assert await sample_texts(temperature=1) != await sample_texts(temperature=1)
    assert await sample_texts(temperature=1, top_p=1e-6) == await sample_texts()


async def test_vision_encoder_repeated_image_is_encoded_once_until_cleared(create_model, encoded_images):
    model = create_model()
    for text in "one", "two":
        await get_next_token_logprobs(model, build_prompt(text, create_noise_image(1)))
    assert len(encoded_images) == 1
    await model.clear_caches()
    assert (
        await get_next_token_logprobs(model, build_prompt("one", create_noise_image(1)))
    ).usage.cached_tokens == 0
    assert len(encoded_images) == 2


async def test_logprob_caches_disabled_returns_same_result(create_model):
    prompt = build_few_shot_prompt(create_noise_image(3))
    uncached = create_model(prefix_cache_mb=0, image_cache_mb=0)
    replies = [await model.logprob(prompt, "Yes") for model in (uncached, uncached, create_model())]
    assert replies[0] == replies[1] == replies[2]


async def test_disk_feature_cache_corrupt_file_or_other_weights_encodes_again(
    create_model, encoded_images, tmp_path
):
    prompt = build_prompt(create_noise_image(1), "What?")
    directory = tmp_path / "features"
    first = await create_model(feature_cache=directory).logprob(prompt, "Yes")
    assert await create_model(feature_cache=directory).logprob(prompt, "Yes") == first
    assert len(encoded_images) == 1
    next(directory.iterdir()).write_bytes(b"cut short")
    assert await create_model(feature_cache=directory).logprob(prompt, "Yes") == first
    other_model_path = tiny_models.save_model("idefics3", tmp_path / "other", seed=1)
    await create_model(feature_cache=directory, embedded_model=other_model_path).logprob(prompt, "Yes")
    assert len(encoded_images) == 3


def test_disk_feature_cache_over_limit_evicts_only_feature_files(tmp_path):
    (tmp_path / "notes.txt").write_text("x" * 9000)
    cache = vision.DiskFeatureCache(tmp_path, 5000)
    for key in range(20):
        cache.put(str(key), torch.zeros(256))
    assert len(list(tmp_path.glob("*.features"))) == 4
    assert (tmp_path / "notes.txt").exists()
    with pytest.raises(ModelUnavailable, match="cannot write to the feature_cache"):
        vision.DiskFeatureCache(tmp_path / "notes.txt", 5000).put("key", torch.zeros(1))


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_vl"])
@pytest.mark.parametrize(
    "control_text", [["<image>"], ["<|image_pad|>"], ["<|im", "_end|>"], ["<", "image>"], ["@@odd@@"]]
)
async def test_logprob_control_tokens_in_text_are_escaped(create_model, architecture, control_text):
    model = create_model(architecture)
    length = len("".join(control_text))
    baseline = await model.logprob(build_prompt(create_noise_image(1), "x"), "x")
    reply = await model.logprob(
        build_prompt(create_noise_image(1), "x", *control_text), "x" + "".join(control_text)
    )
    assert len(reply.value) >= len(baseline.value) + length
    assert reply.usage.prompt_tokens >= baseline.usage.prompt_tokens + 2 * length


async def test_logprob_unpaired_surrogate_succeeds(create_model):
    assert len((await create_model().logprob(build_prompt("a\ud83d\0"), "b\ud83d")).value) == 3


@pytest.mark.parametrize(
    "parts",
    [["x" * tiny_models.CONTEXT_LENGTH], ["x" * 10**7], [create_noise_image(1)] * 200],
    ids=["long", "huge", "images"],
)
async def test_sample_prompt_over_context_length_is_rejected_before_encoding(
    create_model, encoded_images, parts
):
    with pytest.raises(ModelError, match="context length is 2,048"):
        await create_model().sample(build_prompt(*parts), Sampling(1))
    assert not encoded_images


async def test_sample_context_length_reached_truncates_reply(create_model):
    reply = await create_model().sample(build_prompt("x" * (tiny_models.CONTEXT_LENGTH - 22)), Sampling(500))
    assert reply.value[0].truncated and reply.usage.tokens == tiny_models.CONTEXT_LENGTH


async def test_sample_extreme_aspect_ratio_raises_model_error(create_model):
    with pytest.raises(ModelError, match="1000×1 image"):
        await create_model("qwen3_vl").sample(build_prompt(create_noise_image(1, (1000, 1))), Sampling(1))


async def test_stream_same_seed_matches_sample(create_model):
    model = create_model()
    sampling = Sampling(60, temperature=1, seed=3)
    await model.sample(build_prompt("Go"), Sampling(1))
    chunks = [chunk async for chunk in model.stream(build_prompt("Go"), sampling)]
    complete_reply = await model.sample(build_prompt("Go"), sampling)
    assert "".join(chunk.text for chunk in chunks) == complete_reply.value[0].text
    assert [bool(chunk.finish_reason) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1].usage == complete_reply.usage


@pytest.mark.parametrize("text", ["Go", "x" * 1500], ids=["decoding", "prefilling"])
async def test_sample_cancelled_stops_running_and_queued_calls(create_model, monkeypatch, text):
    model = create_model().with_low_priority()
    gate = ForwardGate(monkeypatch)
    calls = asyncio.gather(*(model.sample(build_prompt(text), Sampling(400)) for _ in range(3)))
    await gate.reached.wait()
    calls.cancel()
    with pytest.raises(asyncio.CancelledError):
        await calls
    gate.release_passes()
    await model.sample(build_prompt("Next"), Sampling(1))
    assert len(gate.batches) == 2


async def test_scheduler_target_call_precedes_queued_scorer_calls(create_model, monkeypatch):
    model = create_model()
    gate = ForwardGate(monkeypatch)
    queued = [
        asyncio.create_task(model.with_low_priority().sample(build_prompt(str(i)), Sampling(60)))
        for i in range(5)
    ]
    await gate.reached.wait()
    async with aclosing(model.stream(build_prompt("Now"), Sampling(1))) as chunks:
        first = asyncio.ensure_future(anext(chunks))
        await asyncio.sleep(0)
        gate.release_passes()
        await first
    assert not queued[-1].done()
    await asyncio.gather(*queued)


async def test_load_model_invalid_model_or_device_reports_cause(create_model, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ModelUnavailable, match=r"gpt2, is not one of .* SGLang"):
        await create_model(embedded_model=str(tmp_path)).warm_up()
    with pytest.raises(ModelUnavailable, match="cannot load"):
        await create_model(device="abacus").sample(build_prompt("Go"), Sampling(1))


def test_load_model_default_settings_match_hardware(model_paths):
    assert [weights.select_default_model(gib << 30).split("/")[1] for gib in (0, 4, 8, 80)] == [
        *["SmolVLM-500M-Instruct"] * 2,
        "Qwen3-VL-2B-Instruct",
        "Qwen3-VL-4B-Instruct",
    ]
    loaded = weights.load_model(ModelSettings(embedded_model=model_paths["qwen3_vl"]))
    assert (loaded.model.device.type == "cuda") == HAS_GPU
    assert (loaded.model.dtype != torch.float32) == (HAS_GPU or kernels.has_bfloat16())
    assert loaded.processor.image_processor.size["longest_edge"] == 512 * 1024
