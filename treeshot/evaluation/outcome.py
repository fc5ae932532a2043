"""The result of one method on one query, and the journal from which an interrupted run resumes."""

from pathlib import Path

import msgspec

from treeshot.evidence import Reference


class Outcome(msgspec.Struct, frozen=True):
    key: str
    """Digest of everything that the outcome depends on."""
    method: str
    query: str
    reply: str
    score: float
    """The score of the target's reply or, for the kbqa methods, of the source's first answer."""
    field_scores: dict[str, float]
    """1 or 0 for each field of a JSON answer, by dotted name. Empty for a plain answer."""
    examples: tuple[str, ...]
    fallbacks: tuple[str, ...]
    retryable_fallbacks: tuple[str, ...]
    seconds: float | None
    """Times are None when other queries ran at the same time."""
    rerank_seconds: float | None
    scorer_requests: int
    scorer_tokens: int
    scorer_rounds: int
    target_tokens: int
    target_score: float
    source_answer: str | None
    source_score: float
    source_seconds: float | None
    evidence: int
    citations: tuple[Reference, ...]

    def without_timings(self) -> Outcome:
        return msgspec.structs.replace(self, seconds=None, rerank_seconds=None, source_seconds=None)

    @property
    def shots(self) -> int:
        return len(self.examples)


class _KeyedLine(msgspec.Struct):
    key: str


class Journal:
    """An append-only JSON Lines file with one outcome per line, written immediately."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            complete_lines, newline, _ = file.read().rpartition(b"\n")
            file.truncate(len(complete_lines) + len(newline))  # a killed process can leave a partial line
        self._path = path
        # Decoded on demand: a line from another version may have other fields, and its key is never requested.
        self._lines = {
            msgspec.json.decode(line, type=_KeyedLine).key: line for line in complete_lines.splitlines()
        }

    def get_outcome(self, key: str) -> Outcome | None:
        return msgspec.json.decode(self._lines[key], type=Outcome) if key in self._lines else None

    def append_outcome(self, outcome: Outcome) -> Outcome:
        line = self._lines[outcome.key] = msgspec.json.encode(outcome)
        with self._path.open("ab") as file:
            file.write(line + b"\n")
        return outcome
