"""The lines with which plain transformers asks a model just as ofax does."""

from ofax.models.vlm.processor import ChatProcessor
from ofax.records import Prompt


def plain_usage(processor: ChatProcessor, prompt: Prompt, base: str | None, max_tokens: int) -> str:
    """With a `base`, the folder holds a PEFT adapter for that model."""
    chat = processor.template.open_turn(processor.question(prompt, (1, 1)))
    opening = "AutoModelForImageTextToText.from_pretrained"
    model = (
        f"PeftModel.from_pretrained({opening}({base!r}), folder)" if base else f"{opening}(folder)"
    )
    return f"""\
{"from peft import PeftModel" * bool(base)}
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(folder)
model = {model}
inputs = processor(
    text=[{chat!r}],
    images=[[Image.open("photo.jpg").convert("RGB")]],
    add_special_tokens={not processor.has_start(chat)},
    return_tensors="pt",
).to(model.device, model.dtype)
output = model.generate(
    **inputs,
    do_sample=False,
    repetition_penalty=1.0,
    max_new_tokens={max_tokens},
    eos_token_id={sorted(set(processor.end_tokens))},
)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
""".strip()
