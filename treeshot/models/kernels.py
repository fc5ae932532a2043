"""Faster linear and attention kernels, mainly for x86 CPUs. Importing this module imports PyTorch."""

from typing import Any

import torch

_MIN_QUERIES_FOR_MATMUL = 32


def has_bfloat16() -> bool:
    """Return whether the CPU has native bfloat16 multiplication. Emulation is slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def prepack_linear_layers(model: Any, *, halved: bool) -> None:
    """Prepack the weights of each linear layer once; by default PyTorch repacks them for every product.

    `halved` lets a float32 model store them in float16, which halves memory reads. Arithmetic stays float32.
    """
    if model.device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return
    if model.dtype != torch.float32 and not (model.dtype == torch.bfloat16 and has_bfloat16()):
        return
    halved = (
        halved and model.dtype == torch.float32 and "fbgemm" in torch.backends.quantized.supported_engines
    )
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            # Subclasses are excluded, because their parent modules read their weights directly.
            if type(child) is torch.nn.Linear:
                setattr(parent, name, _Float16Linear(child) if halved else _PackedLinear(child))


class _PackedLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self.bias = linear.bias

    def forward(self, inputs: Any) -> Any:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


class _Float16Linear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, linear: Any) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.detach(), linear.bias)

    def forward(self, inputs: Any) -> Any:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)


def compute_attention(query: Any, key: Any, value: Any, scale: float, *, causal: bool) -> Any:
    """Compute attention on tensors shaped (rows, heads, tokens, head size).

    If `causal`, the queries correspond to the last tokens of `key`.
    """
    row_count, group_count, key_length, head_size = key.shape
    query_length = query.shape[2]
    fused_attention = torch.nn.functional.scaled_dot_product_attention
    if query_length == 1:  # grouped heads then read their shared keys once
        return fused_attention(
            query.reshape(row_count, group_count, -1, head_size), key, value, scale=scale
        ).reshape(query.shape)
    if (
        query.device.type == "cpu"
        and query.dtype == torch.bfloat16
        and query_length >= _MIN_QUERIES_FOR_MATMUL
    ):
        grouped = (query * scale).reshape(row_count * group_count, -1, head_size)
        causal_bias = (
            torch.full((query_length, query_length), -torch.inf, dtype=query.dtype).triu(1)
            if causal
            else None
        )
        parts = zip(grouped, key.flatten(0, 1), value.flatten(0, 1), strict=True)
        return torch.stack([_attend_group(*part, causal_bias) for part in parts]).view(query.shape)
    mask = None
    if causal and query_length < key_length:
        mask = torch.ones(query_length, key_length, dtype=torch.bool, device=query.device).tril(
            key_length - query_length
        )
    key, value = (part.repeat_interleave(query.shape[1] // group_count, dim=1) for part in (key, value))
    return fused_attention(query, key, value, mask, is_causal=causal and mask is None, scale=scale)


def _attend_group(queries: Any, keys: Any, values: Any, causal_bias: Any) -> Any:
    """Use explicit matrix products, which run on the CPU's bfloat16 units, unlike the fused kernel."""
    scores = queries @ keys.mT
    if causal_bias is not None:
        scores.view(-1, len(causal_bias), len(keys))[..., -len(causal_bias) :].add_(causal_bias)
    return scores.softmax(dim=-1) @ values
