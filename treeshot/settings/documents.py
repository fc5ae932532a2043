"""Settings for splitting, captioning and searching documents."""

from pydantic import Field

from treeshot.settings.section import SettingsSection


class DocumentSettings(SettingsSection):
    """Document ingestion, and the `vector` source that searches the passages."""

    passage_bytes: int = Field(default=600, ge=100, le=8000)
    """Maximum passage length in UTF-8 bytes, which track an encoder's token count across scripts better than
    characters do. Add the documents again after changing it."""
    smallest_picture: int = Field(default=48, ge=1)
    """Minimum length in pixels of an image's shorter side. Smaller images are skipped as decoration."""
    description_tokens: int = Field(default=96, ge=1)
    """Maximum number of tokens generated to describe an image."""
    transcription_tokens: int = Field(default=768, ge=1)
    """Maximum number of tokens generated to transcribe a scanned page."""

    top_k: int = Field(default=4, ge=1, le=100)
    """Maximum number of passages returned as evidence."""
    floor: float = Field(default=0.3, ge=-1, le=1)
    """Minimum text similarity between the question and a passage: their cosine, plus the `pair_weight` term.
    The default suits the default text encoder; check it if you change `encoder.text`."""
    pair_weight: float = Field(default=4, ge=0)
    """Weight of the share of the question's Chinese, Japanese or Korean character bigrams that a passage
    contains. The weighted share is added to the text cosine. 0 ranks by the cosine alone."""
    picture_floor: float = Field(default=0.75, ge=-1, lt=1)
    """Minimum cosine similarity between the question's image and a passage's image. The default suits the
    default image encoder; check it if you change `encoder.image`."""
