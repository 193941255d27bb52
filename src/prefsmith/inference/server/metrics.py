"""The Prometheus metrics at `/metrics`. They contain no request text."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from prefsmith.inference.group_ranking import GroupRewards
from prefsmith.judging.session import JudgeSession

_LATENCY_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
# Models' rewards range from about -1 to 1 up to about -50 to 50.
_POSITIVE_REWARD_BUCKETS = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_REWARD_BUCKETS = sorted([0, *_POSITIVE_REWARD_BUCKETS, *(-bound for bound in _POSITIVE_REWARD_BUCKETS)])
_RECENT_REWARD_COUNT = 4096


class Metrics:
    """The collectors of one server. Each server has a separate registry."""

    def __init__(self, judge_session: JudgeSession | None) -> None:
        self.registry = registry = CollectorRegistry()
        self._judge_session = judge_session
        self._judged_totals = GroupRewards([])
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "prefsmith_requests",
            "Requests. Status 499 means that the client disconnected.",
            ["route", "status"],
            registry=registry,
        )
        self.request_seconds = Histogram(
            "prefsmith_request_seconds",
            "Request latency.",
            ["route"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.queued_conversations = Gauge(
            "prefsmith_waiting_conversations", "Conversations in the queue.", registry=registry
        )
        self.batch_size = Histogram(
            "prefsmith_batch_conversations",
            "Conversations per batch.",
            buckets=[2**power for power in range(11)],
            registry=registry,
        )
        self.scored_tokens = Counter("prefsmith_tokens", "Tokens of scored conversations.", registry=registry)
        self.reused_tokens = Counter(
            "prefsmith_shared_tokens", "Tokens reused from a shared prefix.", registry=registry
        )
        self.unscorable_conversations = Counter(
            "prefsmith_unscorable_conversations",
            "Conversations that could not be scored. The action is raise, skip or floor.",
            ["reason", "action"],
            registry=registry,
        )
        self._rewards = Histogram(
            "prefsmith_reward", "Rewards, without floors.", buckets=_REWARD_BUCKETS, registry=registry
        )
        self._response_lengths = Histogram(
            "prefsmith_response_characters",
            "Length of scored responses.",
            buckets=[0, *(2**power for power in range(3, 19))],
            registry=registry,
        )
        self._recent_rewards = rewards = deque[float](maxlen=_RECENT_REWARD_COUNT)
        self._recent_lengths = lengths = deque[int](maxlen=_RECENT_REWARD_COUNT)
        for name, description, compute_value in (
            ("mean", "Mean", partial(statistics.fmean, rewards)),
            ("stddev", "Standard deviation", partial(statistics.stdev, rewards)),
            (
                "length_correlation",
                "Pearson correlation with response length",
                partial(statistics.correlation, rewards, lengths),
            ),
        ):
            help_text = f"{description} of the last {_RECENT_REWARD_COUNT:,} rewards."
            gauge = Gauge(f"prefsmith_recent_reward_{name}", help_text, registry=registry)
            gauge.set_function(partial(_compute_statistic, compute_value))

    def observe_rewards(self, rewards: Sequence[float], response_lengths: Sequence[int]) -> None:
        for reward, length in zip(rewards, response_lengths, strict=True):
            self._rewards.observe(reward)
            self._response_lengths.observe(length)
        self._recent_rewards.extend(rewards)
        self._recent_lengths.extend(response_lengths)

    def observe_comparisons(self, group_rewards: GroupRewards) -> None:
        self._judged_totals.pairing_count += group_rewards.pairing_count
        self._judged_totals.comparison_count += group_rewards.comparison_count
        self._judged_totals.abstention_counts += group_rewards.abstention_counts

    def collect(self) -> Iterator[Metric]:
        """Yield the judges' metrics, if there are judges. The registry calls this for each scrape."""
        if not (session := self._judge_session):
            return
        totals = self._judged_totals
        requests = CounterMetricFamily(
            "prefsmith_judge_requests", "Judge requests that had no stored reply.", labels=["judge"]
        )
        for judge in session.judges:
            requests.add_metric([judge.spec.name], judge.request_count)
        abstentions = CounterMetricFamily(
            "prefsmith_judge_abstentions", "Comparisons without a verdict.", labels=["reason"]
        )
        for reason, count in totals.abstention_counts.items():
            abstentions.add_metric([reason], count)
        yield from (requests, abstentions)
        yield GaugeMetricFamily(
            "prefsmith_judge_cost", "The cost that counts against --max-cost.", session.store.total_cost
        )
        yield CounterMetricFamily(
            "prefsmith_pairings", "Pairs of distinct responses to one prompt.", totals.pairing_count
        )
        yield CounterMetricFamily(
            "prefsmith_judge_comparisons", "Pairings that were sent to judges.", totals.comparison_count
        )
        yield GaugeMetricFamily(
            "prefsmith_judged_fraction",
            "The fraction of the pairings that were sent to judges.",
            totals.comparison_count / totals.pairing_count if totals.pairing_count else math.nan,
        )


def _compute_statistic(compute_value: Callable[[], float]) -> float:
    """Return NaN if there are too few values, or if they are constant and so have no correlation."""
    try:
        return compute_value()
    except statistics.StatisticsError:
        return math.nan
