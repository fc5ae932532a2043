"""What a gateway key is authorized to do."""

from typing import Any

import litellm
from litellm.integrations.custom_guardrail import CustomGuardrail
from litellm.proxy import proxy_server

from treeshot.proxy.auth import ALL_PERMISSIONS, Permissions
from treeshot.proxy.protocol.request_options import MODEL_SUFFIX_MARKER
from treeshot.settings import Settings


def get_permissions(key: Any, settings: Settings) -> Permissions:
    """Return the rights in `settings.gateway_readers`. Key metadata is ignored: its holder may be able to edit it."""
    if _is_admin(key):
        return ALL_PERMISSIONS
    identifiers = {"team": key.team_id, "user": key.user_id, "key": key.token}
    principals = {"*", *(f"{kind}:{identifier}" for kind, identifier in identifiers.items() if identifier)}
    readers = {settings.collection: ("*",), **settings.gateway_readers}
    return Permissions(
        read=tuple(collection for collection, allowed in readers.items() if principals.intersection(allowed))
    )


def can_strip_suffix(key: Any, model: str) -> bool:
    """Return whether `model` may be routed without its options suffix.

    LiteLLM has already selected limits and guardrails by the suffixed name, so renaming would bypass those of the
    base model.
    """
    has_guardrails = any(isinstance(callback, CustomGuardrail) for callback in litellm.callbacks)
    if has_guardrails or not _is_admin(key):
        return False
    router = proxy_server.llm_router
    deployments = router and router.get_model_list(model)
    return not any(MODEL_SUFFIX_MARKER in deployment["model_name"] for deployment in deployments or ())


def _is_admin(key: Any) -> bool:
    return bool(key.user_role == "proxy_admin")
