"""Tiny models of the real architectures, with random weights and a small tokenizer.

Each chat template is written anew here, and frames a turn as its family's does.
"""

import functools
import re

import tokenizers
import torch
import transformers as tf

FAMILIES = ("smolvlm", "qwen2.5", "qwen3", "qwen3.5", "gemma3", "gemma4", "internvl", "onevision")

_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_SMALL["num_attention_heads"] = 2
_SIGLIP = {**_SMALL, "image_size": 32, "patch_size": 8}
_WORDS = """
What colour is the shape this? does image describe Reply with a short answer, then "because" and a
reason, all in one sentence. yes no maybe red green blue yellow ring square because it has of round
hole four equal sides tomato grass sea lemon answer0 answer1 answer2 answer3 user assistant thing0
"""


def _template(start, user, image, end, opening, finished=None):
    """One user turn with a picture, and perhaps the reply. The arguments are Jinja expressions."""
    return (
        f"{{{{ {start} }}}}{{% for turn in messages %}}{{% if turn.role == 'user' %}}"
        f"{{{{ {user} }}}}{{% for part in turn.content %}}"
        f"{{{{ {image} if part.type == 'image' else part.text }}}}{{% endfor %}}"
        f"{{% else %}}{{{{ ({finished or opening}) ~ turn.content[0].text }}}}{{% endif %}}"
        f"{{{{ {end} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}"
    )


def _chatml(image, opening=r"'<|im_start|>assistant\n'", finished=None, start="''"):
    return _template(start, r"'<|im_start|>user\n'", image, r"'<|im_end|>\n'", opening, finished)


def _tokenizer(end, *controls, **named):
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator([_WORDS] * 2, vocab_size=500, show_progress=False)
    pieces.add_special_tokens(["<pad>", "<bos>", end, *controls, *named.values()])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(pieces.to_str()),
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token=end,
        extra_special_tokens=named,
    )


def _text(tokenizer, **more):
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "eos")}
    sizes = {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "initializer_range": 0.2}
    return {**_SMALL, **sizes, **ids, "bos_token_id": tokenizer.bos_token_id, **more}


def _smolvlm():
    tokenizer = _tokenizer(
        "<end_of_utterance>",
        "<|im_start|>",
        *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
        image_token="<image>",
        fake_image_token="<fake_token_around_image>",
        global_image_token="<global-img>",
    )
    ending = r"'<end_of_utterance>\n'"
    chat = _template(
        "'<|im_start|>'", "'User:'", "'<image>'", ending, "'Assistant:'", "'Assistant: '"
    )
    images = tf.Idefics3ImageProcessor(max_image_size={"longest_edge": 32})
    config = tf.Idefics3Config(
        vision_config=_SIGLIP,
        text_config=_text(tokenizer, model_type="llama"),
        scale_factor=2,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return config, tf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=chat)


def _qwen(version):
    tokenizer = _tokenizer(
        "<|im_end|>",
        "<|im_start|>",
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    names = ("image", "video", "vision_start", "vision_end")
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names}
    picture = "'<|vision_start|><|image_pad|><|vision_end|>'"
    size = {"shortest_edge": 16**2, "longest_edge": 64**2}
    images = tf.Qwen2VLImageProcessor(patch_size=8, size=size)
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    tower |= {"patch_size": 8, "out_hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = _text(tokenizer, rope_parameters=rope)
    if version == "2.5":
        tower |= {"window_size": 32, "fullatt_block_indexes": [1]}
        config = tf.Qwen2_5_VLConfig(text_config=text, vision_config=tower, **ids)
        chat = _chatml(picture, start=r"'<|im_start|>system\nBe helpful.<|im_end|>\n'")
        return config, tf.Qwen2_5_VLProcessor(images, tokenizer, tf.Qwen2VLVideoProcessor(), chat)
    tower["num_position_embeddings"], text["head_dim"] = 16, 16
    if version == "3":
        tower["deepstack_visual_indexes"] = [0]
        config, chat = (
            tf.Qwen3VLConfig(text_config=text, vision_config=tower, **ids),
            _chatml(picture),
        )
    else:  # It opens a thinking block unless it is told not to.
        rope["partial_rotary_factor"] = 1.0
        text |= {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
        text |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
        text["layer_types"] = ["linear_attention", "full_attention"]
        config = tf.Qwen3_5Config(text_config=text, vision_config=tower, **ids)
        thinking, done = r"'<|im_start|>assistant\n<think>\n'", r"'\n</think>\n\n'"
        opening = f"{thinking} ~ ({done} if enable_thinking is false else '')"
        chat = _chatml(picture, opening, f"{thinking} ~ {done}")
    return config, tf.Qwen3VLProcessor(images, tokenizer, tf.Qwen3VLVideoProcessor(), chat)


def _gemma3():
    tokenizer = _tokenizer(
        "<eos>",  # A turn ends with another token.
        "<start_of_turn>",
        "<end_of_turn>",
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    turns = r"'<start_of_turn>user\n'", "'<start_of_image>'", r"'<end_of_turn>\n'"
    chat = _template("bos_token", *turns, r"'<start_of_turn>model\n'")
    layers = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    config = tf.Gemma3Config(
        text_config=_text(tokenizer, head_dim=16, query_pre_attn_scalar=16, **layers),
        vision_config={**_SIGLIP, "vision_use_head": False},
        mm_tokens_per_image=4,
        **{
            f"{n}_token_index": getattr(tokenizer, f"{n}_token_id") for n in ("boi", "eoi", "image")
        },
    )
    images = tf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, tf.Gemma3Processor(images, tokenizer, chat, image_seq_length=4)


def _gemma4():
    """Its layers differ in head size."""
    tokenizer = _tokenizer(
        "<eos>",
        "<|turn>",
        "<turn|>",
        boi_token="<|image>",
        eoi_token="<image|>",
        image_token="<|image|>",
        audio_token="<|audio|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
        video_token="<|video|>",
    )
    turns = r"'<|turn>user\n'", "'<|image|>'", r"'<turn|>\n'"
    chat = _template("bos_token", *turns, r"'<|turn>model\n'")
    layers = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    layers |= {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 8}
    tower = {**_SMALL, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 4}
    names = ("boi", "eoi", "image", "audio", "video")
    config = tf.Gemma4Config(
        text_config=_text(tokenizer, head_dim=16, global_head_dim=32, **layers),
        vision_config={**tower, "pooling_kernel_size": 2, "position_embedding_size": 80},
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names},
    )
    images = tf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
    sounds, videos = tf.Gemma4AudioFeatureExtractor(), tf.Gemma4VideoProcessor()
    return config, tf.Gemma4Processor(sounds, images, tokenizer, videos, chat, 70)


def _internvl():
    tokenizer = _tokenizer(
        "<|im_end|>",
        "<|im_start|>",
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = tf.InternVLConfig(
        vision_config={**_SMALL, "image_size": [32, 32], "patch_size": [8, 8]},
        text_config=_text(tokenizer, model_type="qwen2"),
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    images = tf.GotOcr2ImageProcessor(size={"height": 32, "width": 32})
    chat = _chatml(r"'<IMG_CONTEXT>\n'")
    return config, tf.InternVLProcessor(images, tokenizer, tf.InternVLVideoProcessor(), 4, chat)


def _onevision():
    """Its template writes a finished turn with a space that the open turn lacks."""
    tokenizer = _tokenizer(
        "<|im_end|>", "<|im_start|>", image_token="<image>", video_token="<video>"
    )
    turns = "'<|im_start|>user '", r"'<image>\n'", "'<|im_end|>'", r"'<|im_start|>assistant\n'"
    chat, grids = _template("''", *turns, r"'<|im_start|>assistant \n'"), [[32, 32], [32, 64]]
    config = tf.LlavaOnevisionConfig(
        vision_config={**_SIGLIP, "model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=_text(tokenizer, model_type="qwen2"),
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=grids,
    )
    images = tf.LlavaOnevisionImageProcessor(
        size={"height": 32, "width": 32}, image_grid_pinpoints=grids
    )
    videos = tf.LlavaOnevisionVideoProcessor()
    return config, tf.LlavaOnevisionProcessor(images, tokenizer, videos, 16, "full", chat)


MAKERS = {
    "smolvlm": _smolvlm,
    **{f"qwen{version}": functools.partial(_qwen, version) for version in ("2.5", "3", "3.5")},
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "internvl": _internvl,
    "onevision": _onevision,
}


def save_tiny_vlm(folder, family="smolvlm"):
    torch.manual_seed(0)
    config, processor = MAKERS[family]()
    model = tf.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():  # Gemma would ignore all but its last token.
        if parameter.ndim == 2 and not parameter.any():
            parameter.data.normal_(std=0.2)
        elif re.search("post_(attention|feedforward)_layernorm", name) and family == "gemma3":
            parameter.data.fill_(5)
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
