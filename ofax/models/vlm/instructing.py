"""A saved chat template that adds the trained instruction, so that any chat server's bare question
gets a reason. ofax writes its own prompts whole, and takes the addition off when it opens a model.
"""

import json
from collections.abc import Sequence
from typing import Any

_END = "{#- The model's own template follows. #}"
_ADDING = """\
{#- ofax: a question without one of the trained instructions gets the first. -#}
{%- set ofax = namespace(instructions=INSTRUCTIONS, messages=[]) -%}
{%- for turn in messages -%}
  {%- set is_text = turn['content'] is string -%}
  {%- set parts = [{'type': 'text', 'text': turn['content']}] if is_text else turn['content'] or [] -%}
  {%- set asked = parts | selectattr('text', 'string') | map(attribute='text') | join('\\n') | trim -%}
  {%- if turn['role'] == 'user' and not ofax.instructions | select('in', asked) | list -%}
    {%- set text = ((asked ~ '\\n') if asked else '') ~ ofax.instructions[0] -%}
    {%- set pictures = parts | rejectattr('text', 'string') | list -%}
    {%- set content = text if is_text else pictures + [{'type': 'text', 'text': text}] -%}
    {%- set ofax.messages = ofax.messages + [dict(turn, content=content)] -%}
  {%- else -%}
    {%- set ofax.messages = ofax.messages + [turn] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = ofax.messages -%}
"""  # noqa: E501


def with_instructions(template: Any, instructions: Sequence[str]) -> Any:
    if not (isinstance(template, str) and instructions and all(instructions)):
        return template
    listed = json.dumps(list(dict.fromkeys(instructions)), ensure_ascii=False)
    return _ADDING.replace("INSTRUCTIONS", listed) + _END + template


def without_instructions(template: Any) -> Any:
    return template.rpartition(_END)[2] if isinstance(template, str) else template
