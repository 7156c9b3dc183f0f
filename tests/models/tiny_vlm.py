"""Tiny transformers models with random weights, and SmolVLM's real tokenizer and chat template."""

import torch
import transformers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def save_tiny_vlm(folder, family="idefics3"):
    torch.manual_seed(0)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    tokenizer = processor.tokenizer
    image_token = tokenizer.convert_tokens_to_ids("<image>")
    vision = {**_SMALL, "image_size": 32, "patch_size": 8}
    text = {
        **_SMALL,
        "model_type": "llama",
        "vocab_size": len(tokenizer),
        "pad_token_id": 2,
        "initializer_range": 0.2,
    }
    if family == "idefics3":
        processor.image_seq_len = 4
        processor.image_processor.max_image_size = {"longest_edge": 32}
        config = transformers.Idefics3Config(
            vision_config=vision, text_config=text, scale_factor=2, image_token_id=image_token
        )
    else:  # Another family: it reads an inner layer of its tower, and ties its embeddings.
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
        processor = transformers.LlavaProcessor(
            images, tokenizer, 8, "default", processor.chat_template, num_additional_image_tokens=1
        )
        config = transformers.LlavaConfig(
            vision_config={**vision, "model_type": "clip_vision_model"},
            text_config={**text, "tie_word_embeddings": True},
            image_token_index=image_token,
            tie_word_embeddings=True,
        )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
