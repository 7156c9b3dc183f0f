"""The lines with which plain transformers asks a model just as ofax does."""

from typing import Any

from ofax.models.base import Base
from ofax.models.card import picture_names
from ofax.models.vlm.processor import ChatProcessor
from ofax.models.vlm.weights import never_quantized
from ofax.records import Prompt


def _opening_lines(network: Any, base: Base | None) -> str:
    if base is None:
        return "model = AutoModelForImageTextToText.from_pretrained(folder)"
    arguments = f"{base.name!r}, dtype={base.dtype!r}"
    lines = []
    if base.quantized:
        arguments += ", quantization_config=nf4"
        lines.append(f"""\
nf4 = BitsAndBytesConfig(  # The adapter was trained on the base in this form.
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_compute_dtype={base.dtype!r},
    llm_int8_skip_modules={never_quantized(network)!r},
)""")
    lines.append(f"base = AutoModelForImageTextToText.from_pretrained({arguments})")
    lines.append("model = PeftModel.from_pretrained(base, folder)")
    return "\n".join(lines)


def plain_usage(
    network: Any, processor: ChatProcessor, prompt: Prompt, base: Base | None, max_tokens: int
) -> str:
    """With a `base`, the folder holds a PEFT adapter for that model."""
    files = picture_names(len(prompt.example.pictures))
    opened = ", ".join(f'Image.open("{name}").convert("RGB")' for name in files)
    chat = processor.template.open_turn(processor.question(prompt, (1, 1)), len(files))
    imported = "AutoModelForImageTextToText, AutoProcessor"
    if base and base.quantized:
        imported += ", BitsAndBytesConfig"
    decoding = ""
    if base:  # Its own settings may sample. A whole model's folder has ours.
        decoding = f", do_sample=False, repetition_penalty=1.0, max_new_tokens={max_tokens}"
        decoding += f", eos_token_id={sorted(set(processor.end_tokens))}"
    marks_boxes = processor.traits.pointing_tasks and processor.box_form.tokens
    return f"""\
{"from peft import PeftModel" if base else ""}
from PIL import Image
from transformers import {imported}

processor = AutoProcessor.from_pretrained(folder)
{_opening_lines(network, base)}
inputs = processor(
    text=[{chat!r}],
    images={f"[[{opened}]]" if files else None},
    add_special_tokens={not processor.has_start(chat)},
    return_tensors="pt",
).to(model.device, model.dtype)
output = model.generate(**inputs{decoding})
reply = output[0, inputs["input_ids"].shape[1] :]
print(processor.decode(reply, skip_special_tokens={not marks_boxes}))
""".strip()
