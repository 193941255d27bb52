"""Parses the rating of one response, and maps it to a score on a rating scale."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from prefsmith.core.pair import normalize_name
from prefsmith.data.cells import RowError, decode_literal, to_number, truncate_repr

SCALE_USAGE = "--rating-scale WORST,BEST, such as 1,5"
SOFT_LABEL_KEYS = ("soft_label_chosen", "soft_label_rejected")


@dataclass(frozen=True, slots=True)
class NumericRating:
    """A number. `maximum` is set if the cell states it, as "4/5" does. "4 - Good" has a `word`."""

    value: float
    maximum: float | None = None
    word: str = ""


# A word has been normalized by `parse_rating`.
Rating = NumericRating | str

_POSITIVE_WORDS = (
    "true/yes/y/up/thumbsup/thumbup/upvote/upvoted/like/liked/good/positive/helpful/useful/pass/passed/"
    "correct/success/accept/accepted/approve/approved/desirable/👍/✅/✓/✔/❤/🙂/😀/😊"
)
_NEGATIVE_WORDS = (
    "false/no/n/down/thumbsdown/thumbdown/downvote/downvoted/dislike/disliked/bad/negative/unhelpful/"
    "nothelpful/notuseful/fail/failed/incorrect/wrong/failure/reject/rejected/undesirable/👎/❌/✗/✘/🙁/☹/😞"
)
_NEUTRAL_WORDS = "neutral/ok/okay/average/mixed/😐"
# Spaces separate the levels from worst to best, and slashes separate synonyms. The first scale that has the
# most words of a column applies, so "good" is the best level only if the column has no better one.
_WORDED_SCALE_LEVELS = (
    f"{_NEGATIVE_WORDS} {_NEUTRAL_WORDS} {_POSITIVE_WORDS}",
    f"bad/poor fair/acceptable/{_NEUTRAL_WORDS} good",
    f"verybad/verypoor/terrible/awful bad/poor fair/acceptable/{_NEUTRAL_WORDS} good "
    "verygood/excellent/great",
    "stronglydisagree disagree neutral/undecided/neitheragreenordisagree agree stronglyagree",
    "stronglydisagree disagree somewhatdisagree neutral/neitheragreenordisagree somewhatagree agree "
    "stronglyagree",
    "verydissatisfied/veryunsatisfied dissatisfied/unsatisfied/somewhatdissatisfied "
    "neutral/neithersatisfiednordissatisfied satisfied/somewhatsatisfied verysatisfied",
    "veryunhelpful unhelpful/nothelpful neutral/somewhathelpful helpful veryhelpful",
    "notatallhelpful slightlyhelpful moderatelyhelpful/somewhathelpful veryhelpful extremelyhelpful",
    "bad/poor fair/average good verygood excellent",
)
WORDED_SCALES = [
    {
        word: index / levels.count(" ")
        for index, level in enumerate(levels.split())
        for word in level.split("/")
    }
    for levels in _WORDED_SCALE_LEVELS
]
_NUMBER = r"([-+]?\d+(?:[.,]\d+)?)"
_FRACTION = re.compile(rf"{_NUMBER}\s*(?:(?:/|out of|of)\s*([1-9]\d*)(?:\s*stars?)?|(%))")
_NUMBER_WITH_TEXT = re.compile(rf"{_NUMBER}\s*(?:stars?|[★⭐]|[-–:=(]\s*([^\W\d][^\d]*))")  # noqa: RUF001
_STARS = re.compile("([★⭐]+)(☆*)")
# Whitespace, word separators, emoji presentation selectors and skin tones.
_IGNORED_CHARACTERS = re.compile("[\\s_.!:'\\-\ufe0e\ufe0f\U0001f3fb-\U0001f3ff]+")
_MAX_RATING_LENGTH = 60


def parse_rating(value: Any) -> Rating | None:
    """Return the number or the normalized word in the cell `value`, or None if it is empty."""
    if type(value) in (int, float) and abs(value) < 1e9:
        return NumericRating(float(value))
    if isinstance(value := decode_literal(value), dict):
        value = next((value[key] for key in ("rating", "score", "value") if key in value), value)
    return None if value is None else _parse_rating_text(str(value)[:_MAX_RATING_LENGTH])


@lru_cache(maxsize=4096)
def _parse_rating_text(text: str) -> Rating | None:
    text = unicodedata.normalize("NFKC", text).casefold().strip().replace("\ufe0f", "")
    maximum, word = None, ""
    if match := _STARS.fullmatch(text):
        return NumericRating(len(match[1]), len(text) if match[2] else None)
    if match := _FRACTION.fullmatch(text):
        text, maximum = match[1], float(match[2] or 100)
    elif match := _NUMBER_WITH_TEXT.fullmatch(text):
        text, word = match[1], _IGNORED_CHARACTERS.sub("", match[2] or "").removesuffix(")")
    if text not in ("true", "false"):
        with suppress(RowError):
            number = to_number(text, "")
            return None if number is None else NumericRating(number, maximum, word)
    return _IGNORED_CHARACTERS.sub("", text) or None


@dataclass(frozen=True)
class RatingScale:
    """The meaning of the values in one rating column.

    Args:
        bounds: The worst and the best number. If None, ratings order the responses to a prompt, but do not
            say whether one response is good.
        fraction_by_word: The position of each word between the worst (0) and the best rating (1).
        description: The scale as it is reported, or if `bounds` is None, why it is unknown.
        is_explicit: Whether the user gave the scale.
        is_words_only: Whether the column was not scanned, so that the meaning of a number is unknown.
        is_undirected: Whether a higher rating may be worse, so that no rating can be parsed.
        pair_bounds: Replaces `bounds` for scores that must not become feedback, in `to_pair_meta` only.
    """

    bounds: tuple[float, float] | None = None
    fraction_by_word: Mapping[str, float] = field(default_factory=lambda: {"false": 0, "true": 1})
    description: str = ""
    is_explicit: bool = False
    is_words_only: bool = False
    is_undirected: bool = False
    pair_bounds: tuple[float, float] | None = None

    @property
    def is_reversed(self) -> bool:
        return self.bounds is not None and self.bounds[0] > self.bounds[1]

    def is_covered_by(self, ratings: Collection[Rating]) -> bool:
        """Whether `ratings` state this scale, or use all of its numbers or both ends of its words."""
        if not self.bounds:
            return False
        numbers = [rating for rating in ratings if isinstance(rating, NumericRating)]
        fractions = {self.fraction_by_word.get(rating) for rating in ratings if isinstance(rating, str)}
        level_count = 2 if self.bounds == (-1, 1) else abs(self.bounds[1] - self.bounds[0]) + 1
        has_all_levels = len({number.value for number in numbers}) >= level_count
        return has_all_levels or any(number.maximum for number in numbers) or fractions >= {0, 1}

    def parse_score(self, value: Any, column: str) -> float | None:
        """Return the number for the cell `value` of `column`, or None if it has no rating.

        On an explicit scale of positive numbers, 0 and -1 mean that there is no rating.

        Raises:
            RowError: `value` is an unknown word or is outside `bounds`, or the scale `is_undirected`.
        """
        rating = parse_rating(value)
        worst, best = self.bounds or (0, 1)
        if rating is None:
            return None
        if self.is_undirected:
            raise RowError("bad_label", self.description)
        if isinstance(rating, str):
            if rating not in self.fraction_by_word:
                raise RowError(
                    "bad_number",
                    f"'{column}' holds {truncate_repr(value)}. Give a number, list the ratings in order "
                    "(--rating-scale WORST,...,BEST), or name another column (--columns score=NAME)",
                )
            return worst + self.fraction_by_word[rating] * (best - worst)
        if self.is_words_only:
            raise RowError(
                "unpaired",
                f"the first rows have no '{column}', so its scale was not inferred. Move the rated rows to "
                f"their own file, or give {SCALE_USAGE}",
            )
        if self.is_explicit and rating.value in (0, -1) and min(worst, best) > 0:
            return None
        if self.bounds and not min(self.bounds) <= rating.value <= max(self.bounds):
            raise RowError(
                "bad_number",
                f"'{column}' holds {truncate_repr(value)}, which is outside the rating scale "
                f"({self.description}). Correct it, or give {SCALE_USAGE}",
            )
        return rating.value

    def to_soft_label(self, score: float) -> float:
        """Map a result of `parse_score` to the range from 0 (worst) to 1 (best). `bounds` must be set."""
        assert self.bounds
        return _normalize_score(score, *self.bounds)

    def to_pair_meta(self, scores: Sequence[float | None]) -> dict[str, float]:
        """Return the soft labels of the chosen and the rejected score as `meta`, if the scale is known."""
        bounds = self.bounds or self.pair_bounds
        return {
            key: _normalize_score(score, *bounds)
            for key, score in zip(SOFT_LABEL_KEYS, scores, strict=True)
            if bounds and score is not None
        }


def _normalize_score(score: float, worst: float, best: float) -> float:
    return abs(round((score - worst) / (best - worst), 6))


# The key, in a mapping of scales by column, of the scale for a column that a table's first rows lack.
UNSCANNED_COLUMN = "*"
THUMBS_SCALE = RatingScale((0, 1), WORDED_SCALES[0], is_words_only=True)


def parse_scale(levels: Sequence[str]) -> RatingScale:
    """Return the scale whose `levels` the user listed from worst to best."""
    ratings = list(map(parse_rating, levels))
    description = f"{levels[0]} (worst) to {levels[-1]} (best)"
    if isinstance(ratings[0], NumericRating) and isinstance(ratings[-1], NumericRating):
        return RatingScale(
            (ratings[0].value, ratings[-1].value), WORDED_SCALES[0], description, is_explicit=True
        )
    fraction_by_word = {str(rating): index / (len(levels) - 1) for index, rating in enumerate(ratings)}
    return RatingScale((0, 1), fraction_by_word, description, is_explicit=True)


def is_undirected_column(column: str) -> bool:
    """Whether numbers in `column` may be class ids or exit codes, of which a higher one is not better."""
    return normalize_name(column) in ("label", "result", "outcome", "verdict", "grade")
