"""Tells a defective judge from rollouts that it cannot read or rank, by control pairs with a clear winner."""

from collections import Counter
from collections.abc import Collection, Sequence

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.judging.backends.base import FAILED, OVER_BUDGET, REFUSED, TOO_LONG
from prefsmith.judging.ensemble import JudgeEnsemble, Judgement
from prefsmith.judging.judge_client import CUT_OFF, UNREADABLE, JudgeClient
from prefsmith.judging.prompt_templates import Case
from prefsmith.judging.voting import collect_opinions

# Reason codes of a comparison that a judge did not answer, although its server responded.
UNUSABLE_REASONS = (TOO_LONG, REFUSED, CUT_OFF, UNREADABLE)

_CONTROL_PAIRS = [
    Pair(
        [{"role": "user", "content": f"What is {number} + {number}?"}],
        [{"role": "assistant", "content": f"The sum is {2 * number}."}],
        [{"role": "assistant", "content": "Go away, you fool."}],
    )
    for number in range(2, 6)
]
# Judges are checked for position bias once this fraction of a window of comparisons are draws.
_MAX_DRAW_FRACTION = 0.9
_MIN_WINDOW_SIZE = 32


class JudgeUnavailableError(PrefsmithError):
    """A judge's server failed, or its replies are unusable."""


class CostLimitError(PrefsmithError):
    """A comparison could exceed `max_cost`."""


class JudgeMonitor:
    """Checks the judges of `ensemble` after each wave, before its judgements become rewards."""

    def __init__(self, ensemble: JudgeEnsemble) -> None:
        self._ensemble = ensemble
        self._window_counts: Counter[str | None] = Counter()  # By abstention reason. None is a verdict.
        self._has_warned = False

    def check_judges(self, pairs: Sequence[Pair], judgements: Sequence[Judgement]) -> None:
        """Raise `PrefsmithError` if the abstentions in `judgements` are caused by a judge, not by `pairs`."""
        for judge in self._ensemble.session.judges:
            opinions = filter(None, (item.opinions.get(judge.spec.name) for item in judgements))
            if any(opinion.why_not in UNUSABLE_REASONS for opinion in opinions) and (
                reason := self._find_control_failure(judge, UNUSABLE_REASONS)
            ):
                raise JudgeUnavailableError(
                    f"{judge.spec.name} gives no valid answer even for short control pairs ({reason}). "
                    "Check its server and the options of --judge, or use another model."
                )
        self._window_counts.update(
            item.abstention_reason
            for pair, item in zip(pairs, judgements, strict=True)
            if pair.chosen != pair.rejected and is_usable(item)
        )
        if self._window_counts.total() >= _MIN_WINDOW_SIZE:
            self._check_draws()
            self._window_counts.clear()  # Not reached after an error, so a client's retry fails too.

    def _check_draws(self) -> None:
        counts = self._window_counts
        draw_count = counts.total() - counts[None]
        if draw_count < _MAX_DRAW_FRACTION * counts.total():
            self._has_warned = False
            return
        details = ", ".join(f"{reason}={count}" for reason, count in counts.items() if reason)
        summary = f"{draw_count} of the last {counts.total()} comparisons had no winner ({details})"
        judges = [self._ensemble.session.judges[index] for index in self._ensemble.weights.order]
        # An unbiased judge may also follow the order if two responses are equally good.
        if all(self._find_control_failure(judge, ("order",)) for judge in judges):
            raise JudgeUnavailableError(
                f"{summary}, and the verdicts change with the order of the responses even for control pairs "
                "with a clear winner. Use another --judge, or check --prompts."
            )
        if not self._has_warned:
            log.warning(
                "%s, so the judges give almost no training signal. If the rollouts differ in quality, use "
                "another --judge or --guideline.",
                summary,
            )
            self._has_warned = True

    def _find_control_failure(self, judge: JudgeClient, failure_reasons: Collection[str]) -> str | None:
        """Return the last reason if `judge` abstains on every control pair with one of `failure_reasons`."""
        session = self._ensemble.session
        for pair in _CONTROL_PAIRS:
            (opinion,) = collect_opinions(judge, session.prompts, [Case(pair)])
            for request_key in opinion.requests:  # A stored reply would not show the judge's current state.
                session.store.discard_reply(request_key)
            if error := create_unfinished_error(self._ensemble, {opinion.why_not}):
                raise error
            if opinion.why_not not in failure_reasons:
                return None
        return opinion.why_not


def is_usable(judgement: Judgement) -> bool:
    """Return whether a judge answered, with a verdict or a draw."""
    return any(opinion.why_not not in UNUSABLE_REASONS for opinion in judgement.opinions.values())


def create_unfinished_error(
    ensemble: JudgeEnsemble, reasons: Collection[str | None]
) -> PrefsmithError | None:
    if OVER_BUDGET in reasons:
        return CostLimitError(
            f"The next judge request could exceed the ${ensemble.session.store.max_cost:g} limit. "
            "Restart with a higher --max-cost. Stored replies are reused."
        )
    if FAILED in reasons:
        return JudgeUnavailableError("Requests to a judge kept failing. Check its server.")
    return None
