"""A saved chat template that turns any server's bare question into the prompt that was trained.
ofax writes its own prompts whole, and takes the additions off when it opens a model.

The lines must also run in llama.cpp, whose Jinja has few filters, and which leaves each picture in
the text as a mark such as `<__media_ID__>`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_START = "{#- The model's own template follows. #}"
_END = "{#- The model's own template ends here. #}"
_COMPLETING = """\
{#- ofax: pictures come first, a known question gets its choices, and any its instruction. -#}
{%- set enable_thinking = false -%}
{%- set ofax = namespace(messages=[], instructions=INSTRUCTIONS, known=KNOWN) -%}
{%- for turn in messages -%}
  {%- if turn['role'] == 'user' -%}
    {%- set row = namespace(pictures=[], marks='', text='', whole=false) -%}
    {%- if turn['content'] is string -%}
      {%- set row.text = turn['content'] -%}
    {%- else -%}
      {%- for part in turn['content'] -%}
        {%- if part['type'] == 'text' -%}
          {%- set row.text = row.text + '\\n' + part['text'] -%}
        {%- else -%}
          {%- set row.pictures = row.pictures + [part] -%}
        {%- endif -%}
      {%- endfor -%}
    {%- endif -%}
    {%- set pieces = row.text.split('<__media') -%}
    {%- set row.text = pieces[0] -%}
    {%- for piece in pieces[1:] -%}
      {%- set halves = piece.split('__>') -%}
      {%- set row.marks = row.marks + '<__media' + halves[0] + '__>' -%}
      {%- set row.text = row.text + halves[1:] | join('__>') -%}
    {%- endfor -%}
    {%- set row.text = row.text | trim -%}
    {%- for pair in ofax.known -%}
      {%- if (row.text | lower).rstrip('?.! ') == pair[0] -%}
        {%- set row.text = pair[1] -%}
        {%- set row.whole = true -%}
      {%- endif -%}
    {%- endfor -%}
    {%- for instruction in ofax.instructions -%}
      {%- if instruction in row.text -%}{%- set row.whole = true -%}{%- endif -%}
    {%- endfor -%}
    {%- if not row.whole -%}
      {%- set row.text = (row.text + '\\n' + ofax.instructions[0]) | trim -%}
    {%- endif -%}
    {%- set row.text = row.marks + row.text -%}
    {%- set parts = row.pictures + [{'type': 'text', 'text': row.text}] -%}
    {%- set content = row.text if turn['content'] is string else parts -%}
    {%- set ofax.messages = ofax.messages + [{'role': 'user', 'content': content}] -%}
  {%- else -%}
    {%- set ofax.messages = ofax.messages + [turn] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = ofax.messages -%}
"""
_CLOSING = "{% if add_generation_prompt %}{{ CLOSING }}{% endif %}"


def as_trained(
    template: Any, instructions: Sequence[str], known: Mapping[str, str], closing: str
) -> Any:
    """`known` has each fixed question's whole text, and `closing` ends a block of thoughts."""
    if not (isinstance(template, str) and instructions):
        return template
    pairs = [[question.lower().rstrip("?.! "), text] for question, text in known.items()]
    before, _, rest = _COMPLETING.partition("INSTRUCTIONS")
    completing = (
        before
        + _literal(list(dict.fromkeys(instructions)))
        + rest.replace("KNOWN", _literal(pairs))
    )
    whole = completing + _START + template
    if closing:
        whole = whole.removesuffix("\n") + _END + _CLOSING.replace("CLOSING", _literal(closing))
    return whole


def own_template(template: Any) -> Any:
    if not isinstance(template, str):
        return template
    return template.rpartition(_START)[2].partition(_END)[0]


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
