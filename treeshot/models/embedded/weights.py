"""Select a default model for the hardware, and load it."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.image_utils import SizeDict

from treeshot.models import kernels
from treeshot.models.contract import ModelUnavailable
from treeshot.settings.models import ModelSettings

_ONE_TILE = {"do_image_splitting": False, "size": SizeDict(longest_edge=512)}
_HALF_MEGAPIXEL = {"size": SizeDict(shortest_edge=64 * 1024, longest_edge=512 * 1024)}

# The supported architectures: the prefix cache requires full causal attention in every layer.
# Their processors default to 1,000 tokens or more per image, which these settings reduce.
_IMAGE_SETTINGS: dict[str, dict[str, Any]] = {
    "idefics3": _ONE_TILE,
    "qwen2_vl": _HALF_MEGAPIXEL,
    "qwen2_5_vl": _HALF_MEGAPIXEL,
    "qwen3_vl": _HALF_MEGAPIXEL,
}


@dataclass(frozen=True, slots=True)
class LoadedModel:
    name: str
    model: Any
    processor: Any


def select_default_model(free_gpu_bytes: int) -> str:
    """Return the strongest model that leaves enough of `free_gpu_bytes` for the encoder and the caches."""
    if free_gpu_bytes >= 14 * 2**30:
        return "Qwen/Qwen3-VL-4B-Instruct"
    if free_gpu_bytes >= 7 * 2**30:
        return "Qwen/Qwen3-VL-2B-Instruct"
    return "HuggingFaceTB/SmolVLM-500M-Instruct"


def load_model(settings: ModelSettings) -> LoadedModel:
    name = settings.embedded_model
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        device = torch.device(settings.device or torch.accelerator.current_accelerator(True) or "cpu")
        name = name or select_default_model(
            torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        )
        config = transformers.AutoConfig.from_pretrained(name)
        if config.model_type not in _IMAGE_SETTINGS:
            raise ValueError(
                f"its architecture, {config.model_type}, is not one of {', '.join(_IMAGE_SETTINGS)};"
                " serve it with SGLang instead"
            )
        dtype = torch.float32 if settings.precision == "float32" else _select_fastest_dtype(device)
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
        return LoadedModel(name, model.to(device).eval(), _load_processor(name, config))
    except (OSError, ValueError, RuntimeError, AssertionError) as error:  # AssertionError: no CUDA
        cause = str(error).partition("\n")[0]
        raise ModelUnavailable(f"cannot load {name or 'the embedded model'}: {cause}") from error


def _select_fastest_dtype(device: Any) -> Any:
    if device.type != "cuda":
        return torch.bfloat16 if device.type == "cpu" and kernels.has_bfloat16() else torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _load_processor(name: str, config: Any) -> Any:
    base_class: Any = transformers.PROCESSOR_MAPPING[type(config)]

    class ImageOnlyProcessor(base_class):  # type: ignore[misc]
        """Omits the video processor, which cannot load without torchvision."""

        @classmethod
        def get_attributes(cls) -> list[str]:
            return [part for part in base_class.get_attributes() if part != "video_processor"]

    processor = ImageOnlyProcessor.from_pretrained(name)
    vars(processor.image_processor).update(_IMAGE_SETTINGS[config.model_type])
    return processor
