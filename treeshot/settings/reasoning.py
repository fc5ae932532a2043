"""Settings for generating and verifying rationales."""

from pydantic import Field

from treeshot.settings.section import SettingsSection


class ReasoningSettings(SettingsSection):
    """How `treeshot kb reason` generates and verifies rationales."""

    rationales: int = Field(default=3, ge=1)
    """Maximum number of rationales generated for one example."""
    checks: int = Field(default=10, ge=1)
    """Number of answers sampled to verify one rationale."""
    pass_share: float = Field(default=0.7, gt=0, le=1)
    """Fraction of the sampled answers that must be correct for a rationale to be accepted."""
    temperature: float = Field(default=0.7, ge=0)
    """Sampling temperature for rationales and checks."""
    top_p: float = Field(default=0.9, gt=0, le=1)
    """Nucleus sampling threshold for rationales and checks."""
    max_tokens: int = Field(default=256, ge=1)
    """Maximum length of one rationale in tokens. A truncated rationale loses its last sentence."""
    concurrency: int = Field(default=16, ge=1, le=48)
    """Number of examples that one worker processes concurrently. Each holds a database connection. The
    embedded model batches their calls."""
