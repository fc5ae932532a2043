"""Content-addressed image storage: the original bytes, and the normalised copy if it differs."""

from collections.abc import Collection, Mapping

from sqlalchemy import Connection

from treeshot.errors import BadInput
from treeshot.images import Image, normalise
from treeshot.store.database import execute_sql, fetch_binary


def build_placeholder(digest: str) -> Image:
    """Return a placeholder without data that compares equal to the image with `digest`."""
    return Image(digest, b"", "", (0, 0))


def save_images(connection: Connection, images: Collection[Image], originals: Mapping[str, bytes]) -> None:
    """Insert the new images, and lock the existing ones against deletion until this transaction ends."""
    locked_rows = execute_sql(
        connection,
        "SELECT digest FROM treeshot.images WHERE digest = ANY(:digests) FOR KEY SHARE",
        digests=[image.digest for image in images],
    )
    stored_digests = set(locked_rows.scalars())
    for image in sorted(images, key=lambda image: image.digest):
        if image.digest not in stored_digests:
            original = originals.get(image.digest, image.data)
            execute_sql(
                connection,
                """INSERT INTO treeshot.images VALUES (:digest, :original, :normalised, :mime, :width, :height)
                ON CONFLICT DO NOTHING""",
                original=original,
                **_build_decoded_columns(image, original),
            )


def load_images(connection: Connection, digests: Collection[str]) -> dict[str, Image]:
    """Return the normalised images by digest, omitting those inserted through SQL and not yet decoded."""
    rows = fetch_binary(
        connection,
        """SELECT digest, coalesce(normalised, original), mime, width, height FROM treeshot.images
        WHERE digest = ANY(%s) AND mime IS NOT NULL""",
        list(digests),
    )
    return {digest: Image(digest, data, mime, (width, height)) for digest, data, mime, width, height in rows}


def load_originals(connection: Connection, digests: Collection[str]) -> dict[str, bytes]:
    sql = "SELECT digest, original FROM treeshot.images WHERE digest = ANY(%s)"
    return dict(fetch_binary(connection, sql, list(digests)))


def decode_images(
    connection: Connection, digests: Collection[str]
) -> tuple[dict[str, Image], dict[str, str]]:
    """Return `(images, error_messages)` by digest. Unlike `load_images`, also decode and save new images."""
    images = load_images(connection, digests)
    error_messages = {}
    for missing_digest in set(digests) - images.keys():
        for digest, original in load_originals(connection, [missing_digest]).items():
            try:
                images[digest] = normalise(original)
            except BadInput as error:
                error_messages[digest] = str(error)
                continue
            execute_sql(
                connection,
                """UPDATE treeshot.images SET normalised = :normalised, mime = :mime, width = :width,
                height = :height WHERE digest = :digest""",
                **_build_decoded_columns(images[digest], original),
            )
    return images, error_messages


def delete_unreferenced(connection: Connection) -> None:
    """Delete unreferenced images that no trigger deleted: never used, or left by two concurrent deletes."""
    execute_sql(connection, "SELECT treeshot.sweep_images()")


def _build_decoded_columns(image: Image, original: bytes) -> dict[str, object]:
    return {
        "digest": image.digest,
        "normalised": None if image.data == original else image.data,
        "mime": image.mime or None,
        "width": image.size[0],
        "height": image.size[1],
    }
