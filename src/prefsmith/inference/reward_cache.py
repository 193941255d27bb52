"""Rewards on disk, keyed by their conversation and by the settings that produced them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from prefsmith.core.errors import Unscorable
from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.pair import Conversation, hash_messages
from prefsmith.core.progress import create_progress_bar, log
from prefsmith.core.sqlite_cache import SqliteCache
from prefsmith.data.splitting import group_by_first_question
from prefsmith.inference.client.protocol_client import REFUSED
from prefsmith.inference.reward_backends import RewardBackend

FILE_NAME = "rewards.sqlite"
# A row of `makers` holds the settings of one backend.
_SETUP_STATEMENTS = (
    "CREATE TABLE IF NOT EXISTS makers (number INTEGER PRIMARY KEY, settings TEXT NOT NULL UNIQUE)",
    """CREATE TABLE IF NOT EXISTS rewards (
        maker INTEGER NOT NULL REFERENCES makers,
        conversation TEXT NOT NULL,
        reward REAL,
        unscored TEXT,
        PRIMARY KEY (maker, conversation)
    ) WITHOUT ROWID""",
    "INSERT OR IGNORE INTO makers (settings) VALUES (:scope)",
)
# A value is a reward, or the reason code of an `Unscorable`.
_SELECT_STATEMENT = """SELECT coalesce(reward, unscored) FROM rewards JOIN makers ON maker = number
    WHERE settings = :scope AND conversation = :key"""
_INSERT_STATEMENT = """INSERT OR IGNORE INTO rewards
    SELECT number, :key,
        iif(typeof(:value) = 'text', NULL, :value), iif(typeof(:value) = 'text', :value, NULL)
    FROM makers WHERE settings = :scope"""


@dataclass(frozen=True)
class CachedRewards:
    """The result of `get_or_compute_rewards`."""

    rewards: list[float | Unscorable]
    computed_count: int  # Distinct conversations that were not in the cache.
    compute_seconds: float  # Excludes loading the model.


def get_or_compute_rewards(
    backend: RewardBackend, conversations: Sequence[Conversation], directory: Path
) -> CachedRewards:
    """Return one result per conversation, cached in `directory`. `backend` is loaded only on a miss."""
    keys = [
        hash_texts([hash_messages(messages), to_canonical_json(tools)]) for messages, tools in conversations
    ]
    computed_count = 0
    compute_seconds = 0.0

    def log_cache_hits() -> None:
        if cached_count := len(set(keys)) - computed_count:
            log.info(
                "%s: %d rewards are cached, and %d remain to compute",
                backend.name,
                cached_count,
                computed_count,
            )

    def compute_batches(missing_indices: list[int]) -> Iterator[list[tuple[int, float | str]]]:
        nonlocal computed_count, compute_seconds
        computed_count = len(missing_indices)
        log_cache_hits()
        backend.load_model(computed_count)
        start_time = perf_counter()
        message_lists = [conversations[index][0] for index in missing_indices]
        with create_progress_bar(f"Scoring with {backend.name}", computed_count, "responses") as progress_bar:
            for chunk in group_by_first_question(message_lists, backend.chunk_size):
                indices = [missing_indices[position] for position in chunk]
                batch = [conversations[index] for index in indices]
                rewards = backend.compute_rewards(batch, progress_bar.update)
                values = (reward.reason if isinstance(reward, Unscorable) else reward for reward in rewards)
                yield list(zip(indices, values, strict=True))
        compute_seconds = perf_counter() - start_time

    scope = to_canonical_json(backend.settings)
    cache = SqliteCache(directory / FILE_NAME, _SETUP_STATEMENTS, _SELECT_STATEMENT, _INSERT_STATEMENT, scope)
    # A server's refusal is not stored, because the server may have a higher length limit in the next run.
    values = cache.get_or_compute(keys, compute_batches, should_store=lambda value: value != REFUSED)
    rewards = [Unscorable(value) if isinstance(value, str) else value for value in values]
    if not computed_count:
        log_cache_hits()
    return CachedRewards(rewards, computed_count, compute_seconds)
