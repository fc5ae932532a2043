"""Import LiteLLM without its import-time side effects. All imports of it go through this module."""

import os
from typing import Any


def load_litellm() -> Any:
    """Return the `litellm` module. The first call blocks for seconds, so run it off the event loop."""
    # Otherwise the import downloads a price list and a list of Anthropic headers, and loads any .env file.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    import litellm

    litellm.suppress_debug_info = True
    return litellm
