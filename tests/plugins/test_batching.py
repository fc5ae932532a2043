import asyncio
import threading

from tests.support.fakes import ColourEncoder, make_example
from treeshot.plugins.batching import EncoderBatcher
from treeshot.types import Problem


class BlockingBatchEncoder(ColourEncoder):
    def __init__(self):
        self.batches = []
        self.started_event = threading.Event()
        self.release_event = threading.Event()

    def encode(self, problems):
        self.batches.append([problem.question for problem in problems])
        self.started_event.set()
        self.release_event.wait(60)
        if "bad" in self.batches[-1]:
            raise ValueError
        return super().encode(problems)


async def run_queued_calls(*calls, cancelled_indices=()):
    """Return `(results, batches)` for `calls`, where the first blocks the encoder while the others are queued."""
    encoder = BlockingBatchEncoder()
    batcher = EncoderBatcher(encoder)
    tasks = []
    for questions in calls:
        tasks.append(
            asyncio.create_task(
                batcher.encode([make_example("e", question=question).problem for question in questions])
            )
        )
        await asyncio.to_thread(encoder.started_event.wait, 60)
    for index in cancelled_indices:
        tasks[index].cancel()
        await asyncio.wait([tasks[index]])
    encoder.release_event.set()
    return await asyncio.gather(*tasks, return_exceptions=True), encoder.batches


async def test_batcher_queued_calls_share_batch_and_get_matching_vectors():
    results, batches = await run_queued_calls("a", "bc", "x", "d", cancelled_indices=[2])
    assert batches == [["a"], ["b", "c", "d"]]
    for embedding, question in zip(results[0] + results[1] + results[3], "abcd", strict=True):
        assert (embedding.text.pooled == ColourEncoder().encode([Problem(question)])[0].text.pooled).all()


async def test_batcher_failing_call_does_not_fail_other_calls():
    results, _ = await run_queued_calls("a", "b", ["bad"], "c")
    assert [type(result) for result in results] == [list, list, ValueError, list]
