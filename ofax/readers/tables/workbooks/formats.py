"""What a spreadsheet shows for a number or a date, under the usual formats and in English."""

import datetime
import itertools
import re
from decimal import ROUND_HALF_UP, Context, Decimal

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_SECTION = re.compile(rf"(?:{_LITERAL}|[^;])*")
_NUMBER = re.compile(
    rf"(?P<before>(?:{_LITERAL}|[^0#?])*?)"
    r"(?P<whole>[#?0](?:[#?0,]*[#?0])?)(?:\.(?P<decimals>0*[#?]*))?(?:[eE]\+(?P<exponent>0+))?"
    rf"(?P<after>(?:{_LITERAL}|[^0#?,/])*)"
)
_GENERAL = re.compile(rf"((?:{_LITERAL})*)(?:general|@)((?:{_LITERAL}| )*)", re.IGNORECASE)
_DATE_PART = re.compile(rf"{_LITERAL}|am/pm|y+|m+|d+|h+|s+|.", re.IGNORECASE)
_DATE_CODES = {
    "yy": "%y",
    "yyyy": "%Y",
    "m": "%-m",
    "mm": "%m",
    "mmm": "%b",
    "mmmm": "%B",
    "d": "%-d",
    "dd": "%d",
    "ddd": "%a",
    "dddd": "%A",
    "h": "%-H",
    "hh": "%H",
    "n": "%-M",
    "nn": "%M",
    "s": "%-S",
    "ss": "%S",
    "am/pm": "%p",
}
_AS_ISO = re.compile(r"mm-dd-yy|m/d/yy( h:mm)?|yyyy\\?-mm\\?-dd.*", re.IGNORECASE)
"""The first ones stand for the reader's own country's form, which the file does not hold."""
_EXACTLY = Context(prec=400, rounding=ROUND_HALF_UP)

Moment = datetime.date | datetime.time


def as_shown(value: float | Moment, number_format: str) -> str | None:
    """None for a format that is not known here, such as a fraction's."""
    if isinstance(value, Moment):
        return _moment(value, number_format)
    if re.search(r"\[[<>=]", number_format):
        return None
    sections = [found for found in _SECTION.findall(number_format) if found] or ["General"]
    is_marked = value < 0 and len(sections) > 1
    shown = _number(abs(value), sections[is_marked])  # A zero's own look, a dash, is no answer.
    if shown is None or value >= 0 or not re.search("[1-9]", shown):
        return shown
    # A format may mark a negative number by its colour alone.
    return shown if is_marked and re.search("[-(]", shown) else f"-{shown}"


def iso(value: Moment) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _literal(text: str) -> str:
    def shown(match: re.Match[str]) -> str:
        if currency := re.fullmatch(r"\[\$([^-\]]*).*", match[0]):
            return currency[1]
        return {'"': match[0][1:-1], "\\": match[0][1:]}.get(match[0][0], "")

    return re.sub(_LITERAL, shown, text)


def _number(value: float, section: str) -> str | None:
    if general := _GENERAL.fullmatch(section):
        return f"{_literal(general[1])}{value}{_literal(general[2])}"
    match = _NUMBER.fullmatch(section)
    if match is None or (match["exponent"] and len(match["whole"]) > 1):
        return None
    around = re.sub(_LITERAL, "", match["before"] + match["after"])
    number = Decimal(str(value)) * 100 ** around.count("%")
    decimals = match["decimals"] or ""
    exponent = ""
    if match["exponent"]:
        number = Context(len(decimals) + 1, ROUND_HALF_UP).plus(number)
        power = number.adjusted() if number else 0
        number = number.scaleb(-power)
        exponent = f"E{power:+0{len(match['exponent']) + 1}}"
    rounded = number.quantize(Decimal(1).scaleb(-len(decimals)), context=_EXACTLY)
    whole, _, fraction = f"{rounded:{',' * (',' in match['whole'])}f}".partition(".")
    whole = whole.zfill(match["whole"].count("0"))
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    digits = f"{whole}.{fraction}" if fraction else whole
    return f"{_literal(match['before'])}{digits}{exponent}{_literal(match['after'])}".strip()


def _moment(value: Moment, number_format: str) -> str | None:
    if _AS_ISO.fullmatch(number_format):
        return iso(value)
    parts = _DATE_PART.findall(number_format.partition(";")[0])
    codes = [part.lower() for part in parts]
    fields = [place for place, code in enumerate(codes) if code[0] in "ymdhs"]
    for first, second in itertools.pairwise(fields):  # After hours or before seconds, m is minutes.
        if codes[first][0] + codes[second][0] in ("hm", "ms"):
            minutes = second if codes[first][0] == "h" else first
            codes[minutes] = codes[minutes].replace("m", "n")
    pattern = ""
    for part, code in zip(parts, codes, strict=True):
        if code[0] in "ymdh0" and code not in _DATE_CODES:
            return None
        pattern += _DATE_CODES.get(code) or _literal(part).replace("%", "%%")
    return value.strftime(pattern.replace("H", "I") if "am/pm" in codes else pattern)
