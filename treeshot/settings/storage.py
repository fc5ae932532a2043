"""Settings for the database, the encoders and example retrieval."""

from pathlib import Path

from platformdirs import user_data_path
from pydantic import Field, SecretStr

from treeshot.settings.section import SettingsSection


class EncoderSettings(SettingsSection):
    """The models that embed examples, passages and queries."""

    image: str = "google/siglip-base-patch16-224"
    """Name of the sentence-transformers model for images."""
    text: str = "sentence-transformers/all-MiniLM-L6-v2"
    """Name of the sentence-transformers model for text."""


class RetrievalSettings(SettingsSection):
    """Example retrieval: a shortlist by pooled vector in Postgres, reranked with MaxSim."""

    shortlist: int = Field(default=100, ge=1, le=1000)
    """Number of examples that Postgres returns for ranking. At least `candidates` are always returned."""
    ef_search: int = Field(default=200, ge=1, le=1000)
    """Size of the candidate list in an HNSW index search. A higher value improves recall and takes longer."""
    candidates: int = Field(default=20, ge=1, le=200)
    """Number of ranked examples passed to the reranker."""
    token_weight: float = Field(default=0.25, ge=0, le=1)
    """Weight of MaxSim over token vectors. The pooled cosine has weight `1 - token_weight`. Run `treeshot kb
    embed` after changing it, to recalibrate."""


class StorageSettings(SettingsSection):
    """Database."""

    data_dir: Path = Field(default_factory=lambda: user_data_path("treeshot"))
    """Directory in which the embedded Postgres keeps its files. The default is `treeshot` in the platform's
    user data directory."""
    database: SecretStr | None = None
    """A `postgresql://` URL. If unset, the embedded Postgres is used."""
    collection: str = "default"
    """The collection used by commands and requests that name none."""
    encoder: EncoderSettings = EncoderSettings()
    retrieval: RetrievalSettings = RetrievalSettings()
