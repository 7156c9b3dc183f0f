"""The VQA benchmark's way of spelling answers and of turning ten votes into credit."""

import re

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {"none": "0", **{word: str(value) for value, word in enumerate(_NUMBERS)}}
_CONTRACTED = """
    ain't aren't can't could've couldn't didn't doesn't don't hadn't hasn't haven't he'd he's how'd
    how'll how's isn't it'd it'll ma'am might've mightn't must've mustn't needn't not've o'clock
    oughtn't shan't should've shouldn't somebody'd somebody'll somebody's someone'd someone'll
    someone's something'd something'll that's there'd there're there's they'd they'll they're
    they've wasn't we've weren't what'll what're what's what've when's where'd where's where've
    who'd who'll who's who've why'll why're why's won't would've wouldn't y'all you'd you'll you're
    you've
"""
_APOSTROPHES = {word.replace("'", ""): word for word in _CONTRACTED.split()}


def normalise(answer: str) -> str:
    answer = text = " ".join(answer.lower().split())
    in_number = re.search(r"\d,\d", answer)
    for mark in _MARKS:
        touches_space = f"{mark} " in answer or f" {mark}" in answer
        text = text.replace(mark, "" if in_number or touches_space else " ")
    words = (_DIGITS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).split())
    return " ".join(
        _APOSTROPHES.get(word, word) for word in words if word not in ("a", "an", "the")
    )


def credit(votes: int) -> float:
    """VQA accuracy: min(1, others' votes / 3), averaged over leaving out each of ten voters."""
    return min(1.0, round(0.3 * votes, 1))
