"""An ensemble of judges, which is prompted with gold examples, weighted on gold and run as a cascade."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import numpy as np
from pydantic import TypeAdapter

from prefsmith.core.confidence_intervals import Estimate
from prefsmith.core.hashing import hash_texts
from prefsmith.core.logistic_regression import FloatArray
from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.core.settings.labelling import EnsembleSettings
from prefsmith.data.splitting import compute_prompt_key
from prefsmith.judging.backends.base import PENDING_REASONS, REFUSED, TOO_LONG, UNFINISHED
from prefsmith.judging.ensemble_weights import EnsembleWeights, IndexArray, estimate_vote_accuracy
from prefsmith.judging.example_retriever import FewShotRetriever
from prefsmith.judging.judge_client import CUT_OFF, UNREADABLE, JudgeClient
from prefsmith.judging.prompt_templates import Case, PromptTemplates
from prefsmith.judging.response_schemas import Attributes, Check
from prefsmith.judging.session import JudgeSession
from prefsmith.judging.voting import Opinion, collect_opinions, get_verdict_schema
from prefsmith.model.embeddings import Embedder

MIN_MEASURED_PAIRS = 20
_OPINION_ADAPTER = TypeAdapter(Opinion)
# Opinions with these reasons are not cached, because other settings or another API key could fix them.
_UNCACHED_REASONS: tuple[str, ...] = (TOO_LONG, CUT_OFF, REFUSED)


@dataclass(frozen=True)
class JudgeReport:
    """A judge's statistics on gold pairs. Rates are in percent, and None without data."""

    name: str
    weight: float  # From 0 to 1.
    gold_pairs: int = 0
    abstained: dict[str, int] | None = None  # Pair counts by abstention reason.
    accuracy: Estimate | None = None  # On the pairs where the judge did not abstain.
    picks_first: float | None = None  # Replies that prefer Candidate 1. 50 means no position bias.
    picks_longer: float | None = None  # Votes for the longer response.
    gold_picks_longer: float | None = None  # Gold labels for the longer response, on the same pairs.


@dataclass(frozen=True)
class Judgement:
    """The ensemble's result for one pair."""

    probability: float  # That the chosen response is better. NaN while a reply is pending.
    abstention_reason: str | None
    opinions: dict[str, Opinion]  # By name, for the judges that were queried.

    @property
    def is_unfinished(self) -> bool:
        return self.abstention_reason in UNFINISHED

    @property
    def verdict(self) -> str:
        if self.abstention_reason:
            return "abstain"
        return "chosen" if self.probability > 0.5 else "rejected"


class JudgeEnsemble:
    """Combines the opinions of a session's judges. They have equal weight until `fit_to_gold` is called.

    Args:
        session: The judges.
        settings: The numbers of examples and of measured pairs, and the cascade's confidence threshold.
        embedder: Embeds prompts to retrieve few-shot examples.
        uses_attributes: Whether each pair's attributes are requested and included in its verdict prompt.
        keeps_opinions: Whether a cached opinion stays valid when new gold would change its examples.
        caches_unreadable: Whether an opinion with the reason `UNREADABLE` is stored and reused.
    """

    def __init__(
        self,
        session: JudgeSession,
        settings: EnsembleSettings,
        embedder: Embedder,
        uses_attributes: bool,
        keeps_opinions: bool = False,
        caches_unreadable: bool = True,
    ) -> None:
        self.session = session
        self.unfinished_counts: Counter[str] = (
            Counter()
        )  # By reason, the requests that a later run may complete.
        self.weights = EnsembleWeights.create_equal([sum(judge.spec.price or ()) for judge in session.judges])
        self.reports = [
            JudgeReport(judge.spec.name, self.weights.get_weight(judge_index))
            for judge_index, judge in enumerate(session.judges)
        ]
        self._settings = settings
        self._embedder = embedder
        self._uses_attributes = uses_attributes
        self._keeps_opinions = keeps_opinions
        self._uncached_reasons = _UNCACHED_REASONS + (() if caches_unreadable else (UNREADABLE,))
        # The parts of an opinion's cache key that identify the attributes and the examples.
        self._guidance_key_parts = [str(uses_attributes)]
        self._retriever = FewShotRetriever([], embedder, 0)
        self._corrected_attributes: Mapping[str, Attributes] = {}

    @property
    def pending_reason(self) -> str | None:
        """The first of `PENDING_REASONS` that a request has, if any."""
        return next((reason for reason in PENDING_REASONS if reason in self.unfinished_counts), None)

    @property
    def is_calibrated(self) -> bool:
        return self.weights.coefficients is not None

    def fit_to_gold(
        self, gold: Sequence[Pair], corrected_attributes: Mapping[str, Attributes] | None = None
    ) -> None:
        """Use `gold` as few-shot examples, and fit `weights` and `reports` to a sample of it.

        `corrected_attributes` holds annotators' corrections by pair id, which replace the judge's attributes.
        """
        self._retriever = FewShotRetriever(gold, self._embedder, self._settings.examples)
        self._corrected_attributes = corrected_attributes or {}
        if not self._keeps_opinions:
            gold_hash = hash_texts([self._embedder.identity, *(pair.id + pair.winner for pair in gold)])
            self._guidance_key_parts = [str(self._uses_attributes), gold_hash]
        sample = self.select_measured_pairs(gold)
        if not sample:
            return
        # Query every judge before checking for pending replies, so that one batch has all their requests.
        opinions_by_judge = [self._get_opinions(judge, sample) for judge in self.session.judges]
        if self.pending_reason:
            self.weights = EnsembleWeights([], [])
            return

        signed_votes = np.array(
            [
                [opinion.get_signed_vote(pair) for opinion, pair in zip(opinions, sample, strict=True)]
                for opinions in opinions_by_judge
            ]
        ).T
        length_signs = _compute_length_signs(sample)
        prompt_keys = list(map(compute_prompt_key, sample))
        mean_costs = [fmean(opinion.cost for opinion in opinions) for opinions in opinions_by_judge]
        previous_order = self.weights.order
        self.weights = EnsembleWeights.from_gold_votes(signed_votes, length_signs, prompt_keys, mean_costs)
        self.reports = [
            _build_report(
                judge.spec.name,
                self.weights.get_weight(judge_index),
                opinions_by_judge[judge_index],
                signed_votes[:, judge_index],
                length_signs,
                prompt_keys,
            )
            for judge_index, judge in enumerate(self.session.judges)
        ]
        for judge_index in sorted(set(previous_order) - set(self.weights.order)):
            log.warning(
                "Ignoring judge %s: the 95%% lower bound on its gold accuracy is not above 50%%.",
                self.reports[judge_index].name,
            )

    @contextmanager
    def disable_guidance(self) -> Iterator[JudgeEnsemble]:
        """Yield a copy of the ensemble without the user's guideline, examples, attributes or weights."""
        ensemble = JudgeEnsemble(self.session, self._settings, self._embedder, uses_attributes=False)
        ensemble.unfinished_counts = self.unfinished_counts
        original_prompts = self.session.prompts
        self.session.prompts = PromptTemplates(self._settings.prompts, guideline_path=None)
        try:
            yield ensemble
        finally:
            self.session.prompts = original_prompts

    def select_measured_pairs(self, gold: Sequence[Pair]) -> list[Pair]:
        """Return the gold pairs on which judges are evaluated, or none if there are too few."""
        # Ids are hashes, so the lowest ids are a random sample that changes little as gold grows.
        sample = sorted(gold, key=lambda pair: pair.id)[: self._settings.measure_on]
        return sample if len(sample) >= MIN_MEASURED_PAIRS else []

    def judge_pairs(self, pairs: Sequence[Pair]) -> list[Judgement]:
        """Run the cascade, and return one judgement for each pair."""
        opinions_by_pair: list[dict[str, Opinion]] = [{} for _ in pairs]

        def query_judge(judge_index: int, pair_indices: IndexArray) -> FloatArray:
            judge = self.session.judges[judge_index]
            opinions = self._get_opinions(judge, [pairs[index] for index in pair_indices])
            signed_votes = []
            for index, opinion in zip(pair_indices, opinions, strict=True):
                opinions_by_pair[index][judge.spec.name] = opinion
                is_pending = opinion.why_not in PENDING_REASONS
                signed_votes.append(np.nan if is_pending else opinion.get_signed_vote(pairs[index]))
            return np.array(signed_votes)

        probabilities = self.weights.run_cascade(
            _compute_length_signs(pairs), query_judge, self._settings.sure
        )
        return [
            Judgement(probability, self._get_abstention_reason(probability, opinions), opinions)
            for probability, opinions in zip(probabilities.tolist(), opinions_by_pair, strict=True)
        ]

    def get_attributes(self, pairs: Sequence[Pair]) -> dict[str, Attributes | None]:
        """Return attributes by pair id, or None if there are none. Pairs with a pending reply are omitted."""
        attributes_by_id = {pair.id: self._corrected_attributes.get(pair.id) for pair in pairs}
        missing_pairs = []
        if self._uses_attributes:
            missing_pairs = list({pair.id: pair for pair in pairs if not attributes_by_id[pair.id]}.values())
        for pair, answer in zip(missing_pairs, self.session.request_attributes(missing_pairs), strict=True):
            attributes_by_id[pair.id] = answer.value
            if answer.error_reason in UNFINISHED:
                self.unfinished_counts[str(answer.error_reason)] += 1
            if answer.error_reason in PENDING_REASONS:
                del attributes_by_id[pair.id]
        return attributes_by_id

    def check_responses(
        self, pairs: Sequence[Pair], attributes_by_id: Mapping[str, Attributes | None]
    ) -> dict[str, list[Check | None]]:
        """Return, by the id of each objective pair, the checks of its chosen and rejected responses."""
        objective_pairs = [
            pair
            for pair in pairs
            if (attributes := attributes_by_id.get(pair.id)) and attributes.objectivity == "objective"
        ]
        answers_by_pair = self.session.request_checks(objective_pairs)
        for answer in chain.from_iterable(answers_by_pair):
            if answer.error_reason in UNFINISHED:
                self.unfinished_counts[str(answer.error_reason)] += 1
        return {
            pair.id: [answer.value for answer in answers]
            for pair, answers in zip(objective_pairs, answers_by_pair, strict=True)
        }

    def _get_opinions(self, judge: JudgeClient, pairs: Sequence[Pair]) -> list[Opinion]:
        """Return the judge's opinion of each pair, from the cache or from new requests."""
        store = self.session.store
        key_parts = [
            judge.backend.identity,
            self.session.prompts.fingerprint,
            str(judge.spec.max_sample_count),
            *self._guidance_key_parts,
            str((judge.spec.explain, self._settings.examples)),
        ]
        # The response hashes are sorted, so a pair and its flipped copy share a key.
        keys = [hash_texts([*key_parts, pair.hashes[0], *sorted(pair.hashes[1:])]) for pair in pairs]
        cached_opinions = list(map(self._load_opinion, keys))
        judge.count_valid_replies(
            get_verdict_schema(judge.spec), sum(map(_count_valid_replies, filter(None, cached_opinions)))
        )
        uncached_pairs = [pair for pair, cached in zip(pairs, cached_opinions, strict=True) if not cached]
        new_opinions = iter(self._request_opinions(judge, uncached_pairs))

        opinions = []
        for key, cached_opinion in zip(keys, cached_opinions, strict=True):
            opinion = cached_opinion or next(new_opinions)
            opinions.append(opinion)
            if opinion.why_not in UNFINISHED:
                self.unfinished_counts[str(opinion.why_not)] += 1
            elif not cached_opinion and opinion.why_not not in self._uncached_reasons:
                store.add_opinion(key, _OPINION_ADAPTER.dump_json(opinion).decode())
        store.commit()
        return opinions

    def _load_opinion(self, key: str) -> Opinion | None:
        if not (text := self.session.store.get_opinion(key)):
            return None
        opinion = _OPINION_ADAPTER.validate_json(text)
        return None if opinion.why_not in self._uncached_reasons else opinion

    def _request_opinions(self, judge: JudgeClient, pairs: Sequence[Pair]) -> list[Opinion]:
        cases = self._build_cases(pairs)
        opinions = iter(collect_opinions(judge, self.session.prompts, list(filter(None, cases))))
        pending_opinion = Opinion(
            winner=None, strength=0, why_not=self.pending_reason, picks=(0, 0), cost=0, requests=[]
        )
        return [next(opinions) if case else pending_opinion for case in cases]

    def _build_cases(self, pairs: Sequence[Pair]) -> list[Case | None]:
        """Return None for a pair whose prompt needs pending attributes, because it would change later."""
        examples_by_pair = self._retriever.retrieve_examples(pairs)
        attributes_by_id = self.get_attributes([*chain.from_iterable(examples_by_pair), *pairs])
        cases: list[Case | None] = []
        for pair, examples in zip(pairs, examples_by_pair, strict=True):
            if all(required.id in attributes_by_id for required in (pair, *examples)):
                example_cases = [Case(example, attributes_by_id[example.id]) for example in examples]
                cases.append(Case(pair, attributes_by_id[pair.id], example_cases))
            else:
                cases.append(None)
        return cases

    def _get_abstention_reason(self, probability: float, opinions: dict[str, Opinion]) -> str | None:
        reasons = [opinion.why_not for opinion in opinions.values()]
        if not reasons:
            return self.pending_reason or "no_weight"
        if np.isnan(probability):
            return reasons[-1]
        if probability != 0.5:
            return None
        return reasons[-1] if all(reasons) else "split"


def _count_valid_replies(opinion: Opinion) -> int:
    return sum(opinion.picks) if opinion.why_not == UNREADABLE else len(opinion.requests)


def _compute_length_signs(pairs: Sequence[Pair]) -> FloatArray:
    """Return 1 where the chosen response is longer, -1 where it is shorter, and 0 for equal lengths."""
    return np.sign([chosen - rejected for chosen, rejected in (pair.lengths for pair in pairs)]).astype(float)


def _build_report(
    name: str,
    weight: float,
    opinions: list[Opinion],
    signed_votes: FloatArray,
    length_signs: FloatArray,
    prompt_keys: list[str],
) -> JudgeReport:
    first_count, second_count = np.sum([opinion.picks for opinion in opinions], axis=0).tolist()
    reply_count = first_count + second_count
    # The judge voted, and the two responses differ in length.
    is_comparable = signed_votes * length_signs != 0

    def compute_positive_percent(signs: FloatArray) -> float | None:
        return 100 * float((signs[is_comparable] > 0).mean()) if is_comparable.any() else None

    return JudgeReport(
        name,
        weight,
        gold_pairs=len(opinions),
        abstained=dict(Counter(opinion.why_not for opinion in opinions if opinion.why_not)),
        accuracy=estimate_vote_accuracy(signed_votes, prompt_keys),
        picks_first=100 * first_count / reply_count if reply_count else None,
        picks_longer=compute_positive_percent(signed_votes * length_signs),
        gold_picks_longer=compute_positive_percent(length_signs),
    )
