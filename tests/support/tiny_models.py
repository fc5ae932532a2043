"""Tiny models with random weights and a byte-level tokenizer, saved in the Hugging Face layout."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ARCHITECTURES = ["idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
CONTEXT_LENGTH = 2048

_CONTROL_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "@@odd@@"),
]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE_PLACEHOLDER' }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def save_model(architecture, directory, seed=0):
    tokenizer = _build_tokenizer()
    tokenizer.save_pretrained(directory)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(architecture, **_build_config_fields(architecture, tokenizer))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():  # large enough that every position and pixel affects the output
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=1.5 * parameter[0].numel() ** -0.5)
    model.save_pretrained(directory)
    if architecture == "idefics3":
        image_placeholder = "<image>"
        image_config = {
            "image_processor_type": "Idefics3ImageProcessor",
            "max_image_size": {"longest_edge": 64},
        }
        (directory / "processor_config.json").write_text(json.dumps({"image_seq_len": 16}))
    else:
        image_placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
        size = {"shortest_edge": 65536, "longest_edge": 16777216}
        image_config = {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 16, "size": size}
        video_config = {"video_processor_type": "Qwen3VLVideoProcessor"}
        (directory / "video_preprocessor_config.json").write_text(json.dumps(video_config))
    (directory / "preprocessor_config.json").write_text(json.dumps(image_config))
    (directory / "chat_template.jinja").write_text(
        _CHAT_TEMPLATE.replace("IMAGE_PLACEHOLDER", image_placeholder)
    )
    return str(directory)


def _build_tokenizer():
    vocabulary = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    byte_tokenizer = Tokenizer(models.BPE(vocabulary, []))
    byte_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    byte_tokenizer.decoder = decoders.ByteLevel()
    byte_tokenizer.add_special_tokens(_CONTROL_TOKENS)
    end_token = "<|im_end|>"
    return transformers.TokenizersBackend(
        tokenizer_object=byte_tokenizer, eos_token=end_token, pad_token=end_token
    )


def _build_config_fields(architecture, tokenizer):
    get_token_id = tokenizer.convert_tokens_to_ids
    text_config = {
        **{"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 64, "head_dim": 16},
        **{"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{
            "max_position_embeddings": CONTEXT_LENGTH,
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
        },
    }
    vision_config = {"hidden_size": 32, "intermediate_size": 32}
    if architecture == "idefics3":
        vision_config |= {"image_size": 64, "patch_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        ids = {"image_token_id": get_token_id("<image>"), "pad_token_id": tokenizer.pad_token_id}
        return {"text_config": {"model_type": "llama", **text_config}, "vision_config": vision_config, **ids}
    text_config["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision_config |= {"depth": 2, "num_heads": 2, "patch_size": 16} | {
        "qwen2_vl": {"embed_dim": 32, "hidden_size": 64},
        "qwen2_5_vl": {"out_hidden_size": 64, "window_size": 128, "fullatt_block_indexes": [1]},
        "qwen3_vl": {"out_hidden_size": 64, "deepstack_visual_indexes": [0, 1]},
    }[architecture]
    ids = {f"{name}_token_id": get_token_id(f"<|{name}_pad|>") for name in ("image", "video")}
    ids |= {f"vision_{name}_token_id": get_token_id(f"<|vision_{name}|>") for name in ("start", "end")}
    return {"text_config": text_config, "vision_config": vision_config, **ids}
