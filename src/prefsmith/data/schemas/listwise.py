"""Builds pairs or unpaired feedback from the responses to a prompt, and parses rows that list them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from statistics import fmean
from typing import Any

from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.pair import Pair
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.cells import RowError, decode_literal, is_missing, to_list, to_number
from prefsmith.data.schemas.columns import COLUMN_NAMES_BY_ROLE, Columns
from prefsmith.data.schemas.labels import find_winner_index
from prefsmith.data.schemas.pair_builder import Cells, PairBuilder
from prefsmith.data.schemas.paths import get_nested_value, get_path_value
from prefsmith.data.schemas.ratings import SCALE_USAGE, RatingScale, parse_rating

# With `--pairing all`, the number of pairs is quadratic in the number of responses.
MAX_RESPONSES = 256
_SPARSE_PARTNER_COUNT = 8

_TEXT_KEYS = (*COLUMN_NAMES_BY_ROLE["response"], "text")
# Next to `content`, these are parts of the response, and not metadata.
_MESSAGE_KEYS = ("reasoning_content", "tool_calls")
# UltraFeedback's `overall_score` is known to turn some scores of 1 into 10, so other scores take precedence.
_SCORE_KEYS = ("score", "rating", "reward", "fine-grained_score", "annotations", "overall_score", "rank")


@dataclass(frozen=True, slots=True)
class Candidate:
    """One response to a prompt, with its score or rank and its other fields."""

    response: Any
    score: float | None
    metadata: Cells


class ListwiseSchema:
    """Base class of the schemas that build pairs from a list of candidates.

    Args:
        scales: The table's rating scales by column.
        rating_column: The key of this schema's scale in `scales`, or None if it has no ratings.
    """

    def __init__(
        self,
        builder: PairBuilder,
        settings: ReadSettings,
        scales: Mapping[str, RatingScale],
        rating_column: str | None,
    ) -> None:
        self._builder = builder
        self._pairing = settings.pairing
        self.rating_column = rating_column
        self.scale = scales.get(rating_column or "", RatingScale())

    def list_ratings(self, cells: Cells) -> list[Any]:
        """Return the unparsed ratings of the row's responses. May modify `cells`."""
        raise NotImplementedError

    def is_feedback(self, candidates: Sequence[Candidate]) -> bool:
        """Whether `candidates` have ratings on a known scale that give no pair with a winner."""
        if not self.scale.bounds or not candidates:
            return False
        scores = [candidate.score for candidate in merge_repeated_responses(candidates)]
        distinct_count = len(set(scores) - {None})
        if len(scores) == 1 or (self._pairing == "all" and len(scores) > MAX_RESPONSES):
            return True
        return distinct_count == 1 or (distinct_count > 1 and self._pairing == "none")

    def build_feedback(self, cells: Cells, candidate: Candidate, keep_unrated: bool = False) -> Pair:
        """Return `candidate` as unpaired feedback. `cells` is modified and becomes its `meta`."""
        if candidate.score is None and not keep_unrated:
            advice = "" if self.rating_column else ". If a column holds one, name it: --columns score=NAME"
            raise RowError("unrated", f"the response has no rating{advice}")
        soft_label = None if candidate.score is None else self.scale.to_soft_label(candidate.score)
        return self._builder.build_feedback(cells, candidate.response, soft_label=soft_label)

    def _iter_pairs(self, cells: Cells, candidates: Sequence[Candidate], is_rank: bool) -> Iterator[Pair]:
        """Yield the pairs of `candidates` that `pairing` selects. If `is_rank`, a lower score is better."""
        scored = [candidate for candidate in candidates if candidate.score is not None]
        if len(candidates) < 2:
            detail = "its prompt has no second response"
            if scored and not self.scale.bounds and self.scale.description:
                detail += f", and {self.scale.description}. Give {SCALE_USAGE}"
            raise RowError("unpaired", detail)
        if {"best-worst": 0, "sparse": len(scored)}.get(self._pairing, len(candidates)) > MAX_RESPONSES:
            raise RowError(
                "too_many_responses",
                f"its prompt has over {MAX_RESPONSES} responses. Use --pairing best-worst",
            )
        scale = RatingScale() if is_rank else self.scale
        is_rank |= self.scale.is_reversed
        scored.sort(key=lambda candidate: candidate.score or 0, reverse=not is_rank)
        ordered = scored + [candidate for candidate in candidates if candidate.score is None]
        candidate_pairs: Iterable[tuple[Candidate, Candidate]]
        if self._pairing == "best-worst":
            eligible = scored if len(scored) >= 2 else ordered
            candidate_pairs = [(eligible[0], eligible[-1])]
        elif self._pairing == "sparse" and len(ordered) > max(_SPARSE_PARTNER_COUNT + 1, len(scored)):
            candidate_pairs = _list_sparse_pairs(ordered, len(scored))
        else:
            candidate_pairs = combinations(ordered, 2)
        list_id = self._compute_list_id(cells, candidates) if len(candidates) > 2 else None
        score_name = "rank" if is_rank else "score"
        for better, worse in candidate_pairs:
            status = None
            if worse.score is None:
                status = "unlabelled"
            elif better.score == worse.score:
                status = "tie"
            meta = cells | scale.to_pair_meta([better.score, worse.score])
            for side, candidate in (("chosen", better), ("rejected", worse)):
                if candidate.score is not None:
                    meta[f"{score_name}_{side}"] = candidate.score
                if candidate.metadata:
                    meta[side] = candidate.metadata
            yield self._builder.build_pair(
                meta, better.response, worse.response, status=status, list_id=list_id
            )

    def _compute_list_id(self, cells: Cells, candidates: Sequence[Candidate]) -> str:
        prompt_cells = self._builder.list_context_values(cells)
        responses = sorted(to_canonical_json(candidate.response) for candidate in candidates)
        return hash_texts([to_canonical_json(prompt_cells), *responses])


class ResponseListSchema(ListwiseSchema):
    """Each row has all the responses to a prompt, as a list in one column or in numbered columns."""

    def __init__(
        self,
        columns: Columns,
        builder: PairBuilder,
        settings: ReadSettings,
        scales: Mapping[str, RatingScale],
        response_columns: list[str],
    ) -> None:
        self._keeps_cut_off = settings.cut_off == "keep"
        self._response_columns = response_columns
        requested_roles = [role for role in ("scores", "ranks") if role in settings.columns]
        roles = [role for role in requested_roles if role in columns.mapped_columns] or ["scores", "ranks"]
        self._score_role = next(filter(columns.find_by_role, roles), "scores")
        self._score_list_column = columns.find_by_role(self._score_role)
        self._numbered_score_columns = list(columns.find_numbered("score", "rating", "reward").values())
        # A name in `--columns` that is not a column is a path inside each response.
        self._roles_by_nested_path = {
            settings.columns[role]: role for role in requested_roles if role not in columns.mapped_columns
        }
        self._winner_column = None if requested_roles else columns.mapped_columns.get("winner")
        self._winner_values = settings.winner_values
        self._ignored_columns = list(filter(None, map(columns.find_by_role, ("chosen", "rejected"))))
        is_rated = not self._winner_column
        super().__init__(builder, settings, scales, response_columns[0] if is_rated else None)

    def count_responses(self, cells: Cells) -> int:
        items = decode_literal(cells.get(self._response_columns[0]))
        is_list_column = len(self._response_columns) == 1 and isinstance(items, list)
        return len(items) if is_list_column else len(self._response_columns)

    def find_nested_roles(self, cells: Cells) -> set[str]:
        """Return the roles that the user mapped to a path that exists inside this row's responses."""
        items = decode_literal(cells.get(self._response_columns[0]))
        if not isinstance(items, list):
            return set()
        return {
            role
            for path, role in self._roles_by_nested_path.items()
            if any(get_path_value(item, path) is not None for item in items)
        }

    def list_ratings(self, cells: Cells) -> list[Any]:
        values, _, is_rank = self._take_ratings(cells, self._take_items(cells))
        return [] if is_rank else values

    def parse_responses(self, cells: Cells, keep_unpaired: bool) -> list[Pair | RowError]:
        """Return the row's pairs, and an error for each response that is dropped.

        If `keep_unpaired`, ratings that give no pair with a winner are returned as unpaired feedback.
        """
        items = self._take_items(cells)
        values, column, is_rank = self._take_ratings(cells, items)
        scale = RatingScale() if is_rank else self.scale
        scores = [scale.parse_score(value, column) for value in values]
        if len(scores) != len(items):
            raise RowError(
                "bad_label",
                f"there are {len(items)} responses and {len(scores)} scores. Give one score per response",
            )
        for name in self._ignored_columns:
            cells.pop(name, None)
        candidates = []
        results: list[Pair | RowError] = []
        for number, (item, score) in enumerate(zip(items, scores, strict=True), 1):
            candidate = to_candidate(item, score)
            if not self._keeps_cut_off and parse_rating(candidate.metadata.get("cut_off")) == "true":
                detail = f"response {number} was cut off. Raise the token limit, or give --cut-off keep"
                results.append(RowError("cut_off", detail, cells | {"response": item}))
            elif not is_missing(item):
                candidates.append(candidate)
        try:
            if keep_unpaired and not is_rank and self.is_feedback(candidates):
                return results + [self._build_item_feedback(cells, candidate) for candidate in candidates]
            if candidates or not results:
                pairs = self._iter_pairs(cells, candidates, is_rank)
                # A winner says nothing about the order of the other responses.
                has_winner = self._winner_column and len(set(scores)) > 1
                results += list(islice(pairs, len(candidates) - 1 if has_winner else None))
        except RowError as error:
            results.append(error)
        return results

    def _build_item_feedback(self, cells: Cells, candidate: Candidate) -> Pair | RowError:
        meta = cells | ({"chosen": candidate.metadata} if candidate.metadata else {})
        try:
            return self.build_feedback(meta, candidate)
        except RowError as error:
            return RowError(error.reason, str(error), meta | {"response": candidate.response})

    def _take_items(self, cells: Cells) -> list[Any]:
        items = [cells.pop(name, None) for name in self._response_columns]
        items = to_list(items[0], self._response_columns[0]) if len(items) == 1 else items
        # `rank` writes the texts, and the other fields of each response in a parallel list.
        metadata = decode_literal(cells.get("response_meta"))
        if not isinstance(metadata, list) or list(map(type, metadata)) != [dict] * len(items):
            return items
        del cells["response_meta"]
        return [
            fields | {"content" if fields.keys().isdisjoint(_TEXT_KEYS) else _TEXT_KEYS[0]: text}
            for text, fields in zip(items, metadata, strict=True)
        ]

    def _take_ratings(self, cells: Cells, items: list[Any]) -> tuple[list[Any], str, bool]:
        """Return the unparsed ratings of `items`, their column, and whether they are ranks.

        The cells of the ratings are removed.
        """
        if self._winner_column:
            winner = find_winner_index(cells.get(self._winner_column), len(items), self._winner_values)
            values = [None if winner is None else float(index == winner) for index in range(len(items))]
            return values, self._winner_column, False
        list_column = self._score_list_column
        for path, role in self._roles_by_nested_path.items():
            values = [get_path_value(item, path) for item in items]
            if any(value is not None for value in values) or not list_column:
                return values, path, role == "ranks"
        if list_column and not is_missing(cells.get(list_column)):
            return to_list(cells.pop(list_column), list_column), list_column, self._score_role == "ranks"
        if names := self._numbered_score_columns:
            return [cells.pop(name, None) for name in names], "' or '".join(names), False
        for key in _SCORE_KEYS:
            values = [item.get(key) if isinstance(item, dict) else None for item in items]
            if key == "annotations":
                values = list(map(_compute_mean_aspect_rating, values))
            if any(map(parse_rating, values)):
                return values, key, key == "rank"
        return [None] * len(items), "", False


def _list_sparse_pairs(ordered: Sequence[Candidate], scored_count: int) -> list[tuple[Candidate, Candidate]]:
    """Return all pairs of the first `scored_count` candidates, and each candidate with its ring neighbours.

    The ring is ordered by hash, so the pairs are independent of the order of the list.
    """
    hashes = [hash_texts([to_canonical_json(candidate.response)]) for candidate in ordered]
    ring = sorted(range(len(ordered)), key=hashes.__getitem__)
    index_pairs = set(combinations(range(scored_count), 2))
    for offset in range(1, _SPARSE_PARTNER_COUNT // 2 + 1):
        neighbours = zip(ring, ring[offset:] + ring[:offset], strict=True)
        index_pairs.update((min(pair), max(pair)) for pair in neighbours)
    return [(ordered[first], ordered[second]) for first, second in sorted(index_pairs)]


def merge_repeated_responses(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Merge the candidates with the same response into one that has their mean score."""
    if len(candidates) == 1:
        return list(candidates)
    groups: dict[str, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(to_canonical_json(candidate.response), []).append(candidate)
    return [
        replace(group[0], score=_compute_mean_score(candidate.score for candidate in group))
        for group in groups.values()
    ]


def to_candidate(item: Any, score: float | None) -> Candidate:
    """Convert an item of a response list, which is a response or an object that contains a response."""
    if isinstance(item, dict):
        # With a role, `content` is part of a message.
        keys = _TEXT_KEYS if "role" in item or "from" in item else (*_TEXT_KEYS, "content")
        if text_key := next((key for key in keys if key in item), None):
            metadata = {key: value for key, value in item.items() if key != text_key}
            fields = {key: metadata.pop(key, None) for key in _MESSAGE_KEYS if text_key == "content"}
            if any(fields.values()):
                return Candidate({"role": "assistant", "content": item[text_key], **fields}, score, metadata)
            return Candidate(item[text_key], score, metadata)
    return Candidate(item, score, {})


def _compute_mean_aspect_rating(annotations: Any) -> float | None:
    """Return the mean rating in UltraFeedback's `annotations`."""
    aspects = annotations.values() if isinstance(annotations, dict) else ()
    return _compute_mean_score(
        to_number(get_nested_value(aspect, ["Rating"]), "Rating") for aspect in aspects
    )


def _compute_mean_score(scores: Iterable[float | None]) -> float | None:
    present_scores = [score for score in scores if score is not None]
    return fmean(present_scores) if present_scores else None
