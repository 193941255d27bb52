"""The on-disk reward cache."""

import logging

from support import make_assistant_message, make_user_message

from prefsmith.core.errors import Unscorable
from prefsmith.inference.reward_cache import get_or_compute_rewards

RESULTS_BY_RESPONSE = {"good": 1.5, "long": Unscorable("too_long"), "refused": Unscorable("refused")}


class FakeBackend:
    name = "fake"
    chunk_size = 2

    def __init__(self, **settings):
        self.settings = settings
        self.is_loaded = False
        self.scored_responses = []

    def load_model(self, expected_count):
        self.is_loaded = True

    def compute_rewards(self, conversations, on_progress):
        responses = [messages[-1]["content"] for messages, _ in conversations]
        self.scored_responses += responses
        return [RESULTS_BY_RESPONSE[response] for response in responses]


def score_responses(directory, responses, **settings):
    """Score `responses` with a new backend, check the results, and return that backend."""
    backend = FakeBackend(**settings)
    conversations = [([make_user_message("Well?"), make_assistant_message(text)], None) for text in responses]
    cached = get_or_compute_rewards(backend, conversations, directory)
    assert cached.rewards == [RESULTS_BY_RESPONSE[response] for response in responses]
    assert cached.computed_count == len(backend.scored_responses)
    return backend


def test_cache_stores_rewards_and_errors_but_not_server_refusals(tmp_path, caplog):
    caplog.set_level(logging.INFO, "prefsmith")
    responses = ["good", "long", "good", "refused"]
    assert score_responses(tmp_path, responses).scored_responses == ["good", "long", "refused"]
    assert "cached" not in caplog.text
    assert score_responses(tmp_path, responses).scored_responses == ["refused"]
    assert "2 rewards are cached, and 1 remain" in caplog.text


def test_model_is_loaded_only_for_rewards_missing_under_its_settings(tmp_path):
    assert score_responses(tmp_path, ["good"], dtype="float32").is_loaded
    assert score_responses(tmp_path, ["good"], dtype="bfloat16").is_loaded
    assert not score_responses(tmp_path, ["good"], dtype="float32").is_loaded
