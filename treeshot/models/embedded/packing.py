"""Packed forward passes: the requests' tokens are concatenated, and each attends to its own KV cache."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from treeshot.models import kernels
from treeshot.models.embedded.scheduler import ForwardRequest


def install_attention(model: Any) -> None:
    AttentionInterface.register("treeshot_packed", _attend_packed)
    AttentionInterface.register("treeshot_vision", _attend_vision)
    model.set_attn_implementation({"text_config": "treeshot_packed", "vision_config": "treeshot_vision"})


@torch.inference_mode()  # type: ignore[untyped-decorator]
def forward(model: Any, requests: Sequence[ForwardRequest]) -> Sequence[Any]:
    """Return each request's logprobs, shaped (rows * output_count, vocabulary size)."""
    encoder_outputs = None
    if features := [part for request in requests for part in request.features]:
        first, *deepstack_levels = torch.cat(features, dim=1)
        levels = {"pooler_output": [first], "deepstack_features": [[level] for level in deepstack_levels]}
        encoder_outputs = {"image": BaseModelOutputWithDeepstackFeatures(last_hidden_state=first, **levels)}
    # Qwen's position ids have three axes if there is an image. For text alone the axes are equal.
    positions = [request.positions.flatten(-2) for request in requests]
    axes = max(part.shape[:-1] for part in positions)
    hidden = model.model(
        input_ids=torch.cat([request.ids.flatten() for request in requests])[None].to(model.device),
        position_ids=torch.cat([part.expand(*axes, -1) for part in positions], -1)
        .unsqueeze(-2)
        .to(model.device),
        use_cache=False,
        mm_encoder_outputs=encoder_outputs,
        requests=requests,
    ).last_hidden_state[0]
    output_states = [
        part[len(part) - len(request.ids) * request.output_count :]
        for request, part in zip(requests, _split_by_request(hidden, requests), strict=True)
    ]
    logprobs = model.lm_head(torch.cat(output_states)).float().log_softmax(dim=-1)
    return list(logprobs.split([len(part) for part in output_states]))


def _attend_packed(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    _mask: Any,
    *,
    requests: Sequence[ForwardRequest],
    scaling: float,
    **_: Any,
) -> tuple[Any, None]:
    outputs = []
    for request, *parts in zip(
        requests,
        *(_split_by_request(tensor[0].transpose(0, 1), requests) for tensor in (query, key, value)),
        strict=True,
    ):
        queries, keys, values = (part.unflatten(0, request.ids.shape).transpose(1, 2) for part in parts)
        keys, values = request.cache.extend(module.layer_idx, keys, values)
        outputs.append(
            kernels.compute_attention(queries, keys, values, scaling, causal=True)
            .transpose(1, 2)
            .flatten(0, 1)
        )
    return torch.cat(outputs)[None], None


def _attend_vision(
    _module: Any, query: Any, key: Any, value: Any, *_mask: Any, scaling: float, **_: Any
) -> tuple[Any, None]:
    """Non-causal attention for the vision tower. It gets one image at a time, so there is no padding mask."""
    return kernels.compute_attention(query, key, value, scaling, causal=False).transpose(
        1, 2
    ).contiguous(), None


def _split_by_request(packed: Any, requests: Sequence[ForwardRequest]) -> Any:
    return packed.split([request.ids.numel() for request in requests])
