"""A space is one encoder's vectors for one collection. Read, create and drop spaces."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row

from treeshot.errors import TreeshotError
from treeshot.store.collections import UnknownCollectionError
from treeshot.store.database import Database, execute_sql


@dataclass(frozen=True, slots=True)
class Space:
    id: int
    collection: str
    encoder: str
    dimensions: int
    finished: bool
    calibration: dict[str, Any]
    calibrated_drift: int
    calibrated_size: int
    calibrated_seconds_ago: float
    waiting: bool
    """Whether any example or passage is queued for embedding."""


@dataclass(frozen=True, slots=True)
class CollectionState:
    """A snapshot of a collection and its spaces."""

    name: str
    defaults: dict[str, Any]
    revision: int
    drift: int
    spaces: Mapping[str, Space]
    """By encoder name."""

    def accepts_encoder(self, encoder: str) -> bool:
        """Return whether `encoder` may embed the collection without an explicit change of encoders."""
        return not self.spaces or encoder in self.spaces

    def require_encoder(self, encoder: str) -> None:
        """Raise TreeshotError, naming both encoders and the command to run, if `encoder` is not accepted."""
        if not self.accepts_encoder(encoder):
            self.get_serving_space(encoder)

    def is_stale(self, encoder: str) -> bool:
        """Return whether `encoder`'s space, or any space if it has none, needs embedding or calibration."""
        spaces = [self.spaces[encoder]] if encoder in self.spaces else self.spaces.values()
        return not spaces or any(space.waiting or space.calibrated_drift != self.drift for space in spaces)

    def get_serving_space(self, encoder: str) -> Space:
        """Return `encoder`'s space. An unfinished space serves queries only if no other is finished."""
        space = self.spaces.get(encoder)
        if space and (space.finished or not any(other.finished for other in self.spaces.values())):
            return space
        command = f"`treeshot kb embed --collection {shlex.quote(self.name)}`"
        if not self.spaces:
            raise TreeshotError(f"collection {self.name!r} is not embedded yet: run {command}")
        other_encoders = " and ".join(name for name in self.spaces if name != encoder)
        raise TreeshotError(
            f"collection {self.name!r} is embedded with {other_encoders}, not {encoder}: "
            f"run {command} to {'finish re-embedding' if space else 're-embed'} it"
        )


def fetch_states(connection: Connection, name: str | None = None) -> list[CollectionState]:
    """Return the state of the collection `name`, or of all collections if `name` is None."""
    rows = execute_sql(
        connection,
        """SELECT c.name, c.defaults, coalesce(r.revision, 0), coalesce(r.drift, 0), ARRAY(
            SELECT to_jsonb(s) - 'calibrated_at' || jsonb_build_object(
                'calibrated_seconds_ago', extract(epoch FROM now() - s.calibrated_at),
                'waiting', EXISTS (SELECT FROM treeshot.embedding_queue WHERE space = s.id AND fault IS NULL)
                    OR EXISTS (SELECT FROM treeshot.passage_queue WHERE space = s.id))
            FROM treeshot.spaces s WHERE s.collection = c.name ORDER BY s.id)
        FROM treeshot.collections c LEFT JOIN treeshot.revisions r ON r.collection = c.name
        WHERE CAST(:name AS text) IS NULL OR c.name = :name ORDER BY c.name""",
        name=name,
    )
    return [
        CollectionState(
            name, defaults, revision, drift, {space["encoder"]: Space(**space) for space in spaces}
        )
        for name, defaults, revision, drift, spaces in rows
    ]


def get_state(database: Database, name: str) -> CollectionState:
    with database.connect() as connection:
        if matching_states := fetch_states(connection, name):
            return matching_states[0]
    raise UnknownCollectionError(name)


def create_space(database: Database, collection: str, encoder: str, dimensions: int) -> Space:
    """Create the space if it is missing. A trigger creates its index and queues every example and passage."""
    with database.connect() as connection:
        execute_sql(
            connection,
            """INSERT INTO treeshot.spaces (collection, encoder, dimensions)
            VALUES (:collection, :encoder, :dimensions) ON CONFLICT DO NOTHING""",
            collection=collection,
            encoder=encoder,
            dimensions=dimensions,
        )
    return get_state(database, collection).spaces[encoder]


def drop_other_spaces(database: Database, collection: str, encoder: str) -> list[str]:
    """Drop all other encoders' spaces and return their names. Raise unless `encoder`'s space can serve."""
    serving_space = get_state(database, collection).get_serving_space(encoder)
    with database.connect() as connection:
        sql = "DELETE FROM treeshot.spaces WHERE collection = :collection AND id <> :keep RETURNING encoder"
        return list(execute_sql(connection, sql, collection=collection, keep=serving_space.id).scalars())


def sample_examples(connection: Connection, space: Space, size: int) -> Sequence[Row[Any]]:
    """Return up to `size` embedded examples, chosen by a hash of their ids and so the same in any database."""
    return execute_sql(
        connection,
        """SELECT e.* FROM treeshot.examples e JOIN treeshot.embeddings v ON v.example = e.key
        WHERE v.space = :space ORDER BY sha256(convert_to(e.id, 'UTF8')) LIMIT :size""",
        space=space.id,
        size=size,
    ).all()


def save_calibration(database: Database, space: Space, calibration: Mapping[str, Any], drift: int) -> None:
    """Store `calibration`. `drift` is the collection's counter before sampling, so later changes make it stale."""
    with database.connect() as connection:
        execute_sql(
            connection,
            """UPDATE treeshot.spaces SET calibration = CAST(:calibration AS jsonb), calibrated_drift = :drift,
                calibrated_size = (SELECT count(*) FROM treeshot.embeddings WHERE space = :space),
                calibrated_at = now()
            WHERE id = :space AND calibrated_drift <= :drift""",
            calibration=json.dumps(dict(calibration)),
            drift=drift,
            space=space.id,
        )
