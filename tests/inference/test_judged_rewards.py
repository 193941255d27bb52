"""Rewards from judges: the tournament, `RewardFunction` and `serve`, with mock judges on loopback."""

import asyncio
import json
import math
import pickle
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_judges import (
    PERFECT_JUDGE,
    build_completion,
    build_error_response,
    create_judge,
    score_text,
    serve_judge,
)
from prometheus_client.parser import text_string_to_metric_families
from support import generate_learnable_pairs, make_assistant_message, make_user_message, run_cli
from transformers import AutoTokenizer

import prefsmith
from prefsmith import PrefsmithError, RewardClient, RewardFunction, compute_score
from prefsmith.core import retries
from prefsmith.core.http_server import BackgroundServer
from prefsmith.data.writing import write_records
from prefsmith.inference.client import prefsmith_reward
from prefsmith.inference.tournament import Tournament

# From worst to best, for the mock judges.
RESPONSES = [" ".join(["so", *["great"] * count]) for count in range(8)]
WORST, BEST = RESPONSES[0], RESPONSES[-1]
INVERTED_JUDGE = create_judge(lambda first, second: score_text(first) < score_text(second))
# Two processes of a trainer. Rank 1 also has an unscorable rollout.
TRAINER_SCRIPT = """
import json, os, sys
import torch.distributed as distributed
from prefsmith import PrefsmithError, RewardFunction
judge, *responses = sys.argv[1:]
rank = int(os.fork() == 0)
distributed.init_process_group("gloo", store=distributed.FileStore("store", 2), rank=rank, world_size=2)
function = RewardFunction(judge=judge, unscorable=-9)
responses = responses[2 * rank :][:2] + [chr(0xD83D)] * rank
rewards = function(["Well?"] * len(responses), responses, trainer_state=None)
try:
    function([f"Rank {rank}?"], ["Yes."], trainer_state=None)
except PrefsmithError as error:
    print(json.dumps([rank, rewards, function.unscorable_counts, str(error)]))
distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def mock_server():
    with serve_judge(PERFECT_JUDGE) as mock:
        yield mock


@pytest.fixture
def judge(mock_server, tmp_path, monkeypatch):
    """A perfect judge with no calls so far. The default reply store is in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(retries, "RETRY_DELAYS_SECONDS", (0,) * retries.MAX_RETRY_COUNT)
    monkeypatch.setattr(prefsmith_reward, "_RETRY_DELAYS_SECONDS", (0,))
    mock_server.answer = PERFECT_JUDGE
    mock_server.calls.clear()
    return mock_server


@pytest.fixture
def server(judge):
    with prefsmith.serve(judge=judge.format_spec("samples=1,price=1/10"), port=0) as running_server:
        yield running_server


def score_group(judge, responses, model=None, prompt="Well?", **options):
    options.setdefault("judge_spec", judge.format_spec("samples=1"))
    with closing(RewardFunction(model, judge=options.pop("judge_spec"), **options)) as function:
        return function([prompt] * len(responses), responses)


def read_metrics(server):
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


@settings(max_examples=25)
@given(st.lists(st.floats(-3, 3), max_size=40), st.sampled_from([1.0, math.inf]), st.randoms())
def test_tournament_respects_its_limits_and_maximizes_the_posterior(prior_scores, max_gap, rng):
    tournament = Tournament(prior_scores, max_gap=max_gap)
    waves, outcomes = [], {}
    while matches := tournament.select_matches():
        waves.append(matches)
        outcomes |= {match: rng.choice([0, 0.5, 1]) for match in matches}
        tournament.add_outcomes({match: outcomes[match] for match in matches})
    limit = max(2, math.ceil(math.log2(len(prior_scores) or 1)))
    assert len(waves) <= limit and len(set(map(frozenset, outcomes))) == sum(map(len, waves))
    match_counts = Counter(index for match in outcomes for index in match)
    assert all(count <= limit for count in match_counts.values())
    if max_gap == math.inf and len(prior_scores) > 1:
        assert len(match_counts) == len(prior_scores)
    scores = prior_scores + tournament.adjustments
    gradient = tournament.adjustments / 2
    for (first, second), outcome in outcomes.items():
        assert abs(prior_scores[first] - prior_scores[second]) < max_gap
        error = 1 / (1 + math.exp(scores[second] - scores[first])) - outcome
        gradient[[first, second]] += error, -error
    assert gradient == pytest.approx(0, abs=1e-4)


@settings(max_examples=15)
@given(st.permutations(range(8)))
def test_best_of_8_ranks_first_with_a_perfect_judge(qualities):
    tournament = Tournament([0] * 8)
    while matches := tournament.select_matches():
        tournament.add_outcomes(
            {(left, right): qualities[left] > qualities[right] for left, right in matches}
        )
    assert tournament.adjustments[qualities.index(7)] > sorted(tournament.adjustments)[-2]


def test_judges_rank_with_few_pairings_in_both_orders_whatever_the_rollout_order(judge):
    rewards = score_group(judge, RESPONSES)
    candidates = {tuple(call.candidates) for call in judge.calls}
    assert candidates == {(second, first) for first, second in candidates}
    assert len(judge.calls) <= 2 * 12 and np.corrcoef(rewards, range(8))[0, 1] > 0.8
    assert sum(rewards) == pytest.approx(0, abs=1e-4)

    # A new function finds every reply in the store. Copies and other prompts change nothing.
    judge.calls.clear()
    function = pickle.loads(pickle.dumps(RewardFunction(judge=judge.format_spec("samples=1"))))
    with closing(function):
        prompts = ["Other?", *["Well?"] * 9, "Other?"]
        shuffled_rewards = function(prompts, ["Same.", *RESPONSES[::-1], BEST, "Same."])
    assert shuffled_rewards == [0, *rewards[::-1], rewards[-1], 0] and not judge.calls
    all_pairing_rewards = score_group(judge, RESPONSES, opponents=7)
    assert all_pairing_rewards == sorted(set(all_pairing_rewards))


def test_judge_is_asked_only_where_the_model_is_unsure_and_keeps_its_scale(judge, tiny_reward_model):
    model = prefsmith.RewardModel(tiny_reward_model, dtype="float32")
    responses = RESPONSES[:3]
    model_rewards = model.score_responses("Well?", responses)
    low, middle, high = np.argsort(model_rewards)
    gaps = {pair: model_rewards[pair[1]] - model_rewards[pair[0]] for pair in ((low, middle), (middle, high))}
    loser, winner = min(gaps, key=gaps.get)
    sure = 1 / (1 + math.exp(-sum(gaps.values()) / 2))
    judge.answer = create_judge(lambda first, _: first == responses[loser])

    rewards = score_group(judge, responses, model, sure=sure)
    assert [set(call.candidates) for call in judge.calls] == [{responses[loser], responses[winner]}] * 2
    assert rewards[loser] > rewards[winner]
    assert rewards[3 - loser - winner] == pytest.approx(model_rewards[3 - loser - winner], abs=1e-5)
    assert sum(rewards) == pytest.approx(sum(model_rewards), abs=1e-4)
    assert score_group(judge, [WORST], model) == pytest.approx(model_rewards[:1], abs=1e-5)
    model.pipeline = replace(model.pipeline, reward_std=0.25)
    assert score_group(judge, responses, model, sure=sure) == pytest.approx(4 * np.array(rewards), abs=1e-4)


def test_server_with_a_model_and_a_judge_parses_template_text(judge, tiny_reward_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_reward_model)
    prompt = tokenizer.apply_chat_template(
        [make_user_message("Well?")], tokenize=False, add_generation_prompt=True
    )
    responses = [WORST, BEST + tokenizer.eos_token, "word " * 2000]
    with prefsmith.serve(tiny_reward_model, judge=judge.format_spec("samples=1"), port=0) as server:
        rewards = RewardFunction(server.url, unscorable=-9)([prompt] * 3, responses)
        assert (
            httpx.post(f"{server.url}/slime", json={"prompt": "Well?", "response": BEST}).status_code == 409
        )
    assert rewards[1] > rewards[0] > rewards[2] == -9
    assert [set(call.candidates) for call in judge.calls] == [{WORST, BEST}] * 2
    with pytest.raises(PrefsmithError, match="needs --policy"):
        score_group(judge, responses[:2], prompt=prompt)
    worst_reward, best_reward = score_group(judge, responses[:2], prompt=prompt, policy=tiny_reward_model)
    assert best_reward == -worst_reward > 0 and len(judge.calls) == 2


@pytest.mark.parametrize(("reasoning", "call_count"), [("strip", 0), ("keep", 2)])
def test_reasoning_decides_whether_judges_read_thinking(judge, reasoning, call_count):
    responses = [
        "<think>awful</think>Yes.",
        [make_assistant_message("Yes.") | {"reasoning_content": "great"}],
    ]
    first_reward, second_reward = score_group(judge, responses, reasoning=reasoning)
    assert len(judge.calls) == call_count
    assert first_reward < second_reward if call_count else first_reward == second_reward


def test_only_the_rollouts_that_a_judge_cannot_read_are_unscorable(judge):
    expected = score_group(judge, RESPONSES[:2])
    judge.answer = lambda call: (
        build_error_response(400, "Flagged.") if "forbidden" in call.prompt else PERFECT_JUDGE(call)
    )
    spec = judge.format_spec("samples=1,context=4000")
    image_message = make_assistant_message([{"type": "image_url", "image_url": {"url": "a.png"}}])
    responses = [*RESPONSES[:2], "word " * 9000, "forbidden", "\ud83d", [image_message]]
    with closing(RewardFunction(judge=spec, unscorable=-9)) as function:
        assert function(["Well?"] * 6, responses) == [*expected, -9, -9, -9, -9]
    assert function.unscorable_counts == {"too_long": 1, "refused": 1, "not_text": 2}
    with pytest.raises(PrefsmithError, match=r"Conversation 3 cannot be scored.*context window"):
        score_group(judge, responses[:3], judge_spec=spec)


def create_failing_judge(should_fail, finish_reason="stop"):
    return lambda call: (
        build_completion("Hello!", finish_reason) if should_fail(call) else PERFECT_JUDGE(call)
    )


@pytest.mark.parametrize(
    ("finish_reason", "reason", "valid_count"),
    [("stop", "unreadable", 1), ("stop", "unreadable", 4), ("length", "cut_off", 2)],
)
def test_rollout_that_breaks_the_judge_gets_the_floor_until_the_judge_recovers(
    judge, finish_reason, reason, valid_count
):
    responses = ["awful", *RESPONSES[:valid_count]]
    with closing(RewardFunction(judge=judge.format_spec("samples=1,reply=10"), unscorable=-9)) as function:
        judge.answer = create_failing_judge(lambda call: "awful" in call.candidates, finish_reason)
        rewards = function(["Well?"] * len(responses), responses)
        assert rewards == [-9, *function(["Well?"] * (valid_count + 1), [*responses[1:], WORST])[:-1]]
        judge.answer = PERFECT_JUDGE
        assert -9 < function(["Well?"] * len(responses), responses)[0] < 0
    assert function.unscorable_counts == {reason: 1}


def test_retries_of_many_unreadable_comparisons_are_not_taken_for_an_outage(judge):
    judge.answer = create_failing_judge(lambda call: "awful" in " ".join(call.candidates))
    responses = [*RESPONSES[:3], *(f"awful {index}" for index in range(3))]
    rewards = score_group(judge, responses, opponents=5, unscorable=-9)
    assert rewards[2] > rewards[1] > rewards[0] > -9 and rewards[3:] == [-9] * 3


def test_rollout_that_breaks_only_the_comparisons_that_it_would_lose_gains_nothing(judge):
    responses = RESPONSES[:4]
    expected = score_group(judge, responses, opponents=3)
    for index, expected_reward in ((0, -9), (1, expected[1])):
        judge.answer = create_failing_judge(
            lambda call, index=index: min(call.candidates) == responses[index] != max(call.candidates)
        )
        rewards = score_group(judge, responses, prompt=f"{index}?", opponents=3, unscorable=-9)
        assert rewards[index] == pytest.approx(expected_reward, abs=1e-4) and rewards[3] > rewards[2] > -9


def test_rollout_that_breaks_the_judge_gets_less_than_the_models_reward(judge, tiny_reward_model):
    model = prefsmith.RewardModel(tiny_reward_model, dtype="float32")
    judge.answer = create_failing_judge(lambda call: WORST in call.candidates)
    rewards = score_group(judge, RESPONSES[:3], model, sure=0.99)
    assert rewards[0] < model.score_responses("Well?", [WORST])[0] - 0.1


@pytest.mark.parametrize("failure_count", [2, 3, 4])
def test_transient_unreadable_replies_do_not_change_the_rewards(judge, failure_count):
    expected = score_group(judge, [WORST, BEST], prompt="Other?")
    judge.calls.clear()
    judge.answer = create_failing_judge(lambda _: len(judge.calls) <= failure_count)
    assert score_group(judge, [WORST, BEST], unscorable=-9) == expected


@pytest.mark.parametrize(
    "reply",
    [build_completion("Hello!"), build_completion("", "length"), build_error_response(400, "Flagged.")],
)
def test_outage_in_the_last_wave_gives_no_reward_and_is_not_cached(judge, reply):
    expected = score_group(judge, RESPONSES[:4], prompt="Other?")
    judge.calls.clear()
    with closing(RewardFunction(judge=judge.format_spec("samples=1,reply=10"), unscorable=-9)) as function:
        judge.answer = lambda call: reply if len(judge.calls) > 4 else PERFECT_JUDGE(call)
        with pytest.raises(PrefsmithError, match=r"no valid answer|status 400"):
            function(["Well?"] * 4, RESPONSES[:4])
        judge.answer = PERFECT_JUDGE
        assert function(["Well?"] * 4, RESPONSES[:4]) == expected


def test_draws_warn_once_and_stop_the_run_if_the_judge_always_follows_the_order(judge, caplog):
    responses = [f"Response {index}." for index in range(9)]
    with closing(RewardFunction(judge=judge.format_spec("samples=1"), opponents=8)) as function:
        # This judge prefers Candidate 1 only between equally good responses.
        judge.answer = create_judge(lambda first, _: "fool" not in first)
        assert function(["Well?"] * 9, responses) == function(["Well?"] * 9, responses) == [0] * 9
        assert caplog.text.count("36 of the last 36 comparisons had no winner (order=36)") == 1
        judge.answer = create_judge(lambda *_: True)
        for _ in range(2):
            with pytest.raises(PrefsmithError, match="change with the order"):
                function(["Well?"] * 9, responses)


def test_gold_removes_an_inverted_judge(judge, tmp_path):
    write_records((pair.to_record() for pair in generate_learnable_pairs(20)), tmp_path / "gold.jsonl")
    (tmp_path / "guideline.txt").write_text("Prefer praise.")
    judge.answer = lambda call: (INVERTED_JUDGE if call.body["model"] == "bad" else PERFECT_JUDGE)(call)
    bad_spec, good_spec = (judge.format_spec("samples=1", name) for name in ("bad", "good"))
    options = {"gold": "gold.jsonl", "guideline": "guideline.txt", "examples": 0}
    worst_reward, best_reward = score_group(judge, [WORST, BEST], judge_spec=[bad_spec, good_spec], **options)
    assert best_reward > worst_reward and all("Prefer praise." in call.prompt for call in judge.calls)
    assert {call.body["model"] for call in judge.calls if "Well?" in call.conversation} == {"good"}
    with pytest.raises(PrefsmithError, match="better than chance"):
        score_group(judge, [WORST, BEST], judge_spec=bad_spec, **options)


def test_outage_and_unreadable_replies_give_no_reward_and_the_server_recovers(judge, server):
    client = RewardClient(server.url)
    assert RewardFunction(server.url)([f"{index}?" for index in range(20)] * 2, [WORST] * 20 + [BEST] * 20)
    judge.answer = lambda _: build_error_response(500, "Down.")
    with pytest.raises(PrefsmithError, match=r"502.*kept failing"):
        client.score_responses("Outage?", [WORST, BEST])
    # The 40 valid replies so far must not hide these 80.
    judge.answer = lambda _: build_completion("Hello!")
    with pytest.raises(PrefsmithError, match=r"502.*no valid answer"):
        RewardFunction(server.url)([f"{index}!" for index in range(40)] * 2, [WORST] * 40 + [BEST] * 40)
    judge.answer = PERFECT_JUDGE
    for prompt in ("Outage?", "0!"):
        worst_reward, best_reward = client.score_responses(prompt, [WORST, BEST])
        assert best_reward > worst_reward


def test_cost_limit_gives_no_reward_but_stored_replies_still_do(judge):
    spec = judge.format_spec("samples=1,price=0/1000,reply=10")
    with prefsmith.serve(judge=spec, max_cost=0.035, port=0) as server:
        client = RewardClient(server.url)
        rewards = client.score_responses("First?", [WORST, BEST])
        with pytest.raises(PrefsmithError, match=r"402.*--max-cost"):
            client.score_responses("Second?", [WORST, BEST])
        assert client.score_responses("First?", [WORST, BEST]) == rewards
    assert len(judge.calls) == 3


def test_callers_without_whole_groups_are_refused(judge, server, tmp_path):
    rollout = {"prompt": "Well?", "response": BEST}
    bodies = {
        "/slime": rollout,
        "/get_reward": {"query": ["a", "b"]},
        "/score": {"conversations": [rollout] * 2},
    }
    bodies |= {route: {"input": "a"} for route in ("/classify", "/pooling", "/v1/embeddings")}
    for route, body in bodies.items():
        response = httpx.post(server.url + route, json=body)
        assert response.status_code == 409 and "all rollouts of a prompt" in response.text
    with pytest.raises(PrefsmithError, match="score_responses"):
        RewardClient(server.url).score([rollout] * 2)
    prefsmith_reward.compute_scores(solution_strs=[BEST] * 2, extra_infos=[rollout] * 2, url=server.url)
    with pytest.raises(PrefsmithError, match="compute_scores"):
        compute_score(None, BEST, extra_info=rollout, url=server.url)
    with pytest.raises(PrefsmithError, match="Conversation 2 is the only rollout"):
        RewardFunction(server.url)(["Well?", "Other?", "Well?"], RESPONSES[:3])
    write_records((pair.to_record() for pair in generate_learnable_pairs(3)), tmp_path / "pairs.jsonl")
    with pytest.raises(PrefsmithError, match="prefsmith eval --judge"):
        prefsmith.eval(server.url, "pairs.jsonl")
    assert not judge.calls


def test_client_splits_a_batch_only_between_prompts_and_metrics_count_the_comparisons(judge):
    judge.answer = lambda call: (
        build_completion({"reason": "So.", "better": "tie"})
        if "C?" in call.conversation
        else PERFECT_JUDGE(call)
    )
    with prefsmith.serve(judge=judge.format_spec("samples=1,price=1/10"), max_queue=7, port=0) as server:
        function = RewardFunction(server.url)
        rewards = function(["A?", "B?", "C?"] * 4, [text for text in RESPONSES[:4] for _ in range(3)])
        metrics = read_metrics(server)
        samples = [SimpleNamespace(prompt="A?", response=text) for text in RESPONSES[:4]]
        arguments = SimpleNamespace(rm_url=server.url, group_rm=True)
        slime_rewards = asyncio.run(prefsmith_reward.compute_group_rewards(arguments, samples))
        with pytest.raises(PrefsmithError, match="in one request"):
            function(["A?"] * 8, RESPONSES)
    assert rewards[::3] == rewards[1::3] == slime_rewards == score_group(judge, RESPONSES[:4], prompt="A?")
    assert rewards[2::3] == [0] * 4 and function.abstention_counts == {"tie": 4}
    assert metrics["prefsmith_judge_requests_total"] == len(judge.calls) == 24
    assert metrics["prefsmith_judge_cost"] == pytest.approx(24 * 200e-6)
    assert metrics["prefsmith_judged_fraction"] == pytest.approx(4 / 6)
    assert metrics["prefsmith_judge_abstentions_total"] == 4 and metrics["prefsmith_reward_count"] == 12


def test_concurrent_requests_share_a_wave_while_the_server_responds(judge, server):
    is_released = threading.Event()
    barrier = threading.Barrier(6, timeout=30)  # Only the 3 later requests together can pass it.

    def handle_call(call):
        is_released.wait(30) if "First?" in call.conversation else barrier.wait()
        return PERFECT_JUDGE(call)

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    judge.answer = handle_call
    client = RewardClient(server.url)
    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(client.score_responses, "First?", [WORST, BEST])]
        wait_until(lambda: judge.calls)
        futures += [executor.submit(client.score_responses, f"{index}?", [WORST, BEST]) for index in range(3)]
        wait_until(lambda: read_metrics(server)["prefsmith_waiting_conversations"] == 8)
        time.sleep(0.2)  # They are counted before they are parsed.
        is_released.set()
    assert len({tuple(future.result()) for future in futures}) == 1 and not barrier.broken


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "a reward model, a --judge"),
        ({"model": "some/model", "gold": "gold.jsonl"}, "--gold applies to judges"),
        ({"judge": "j@http://127.0.0.1:1", "normalize": True}, "needs a reward model"),
        ({"judge": "j@https://judge.invalid"}, "this server's own key"),
    ],
)
def test_invalid_combination_is_rejected_at_the_start(monkeypatch, options, message):
    monkeypatch.setenv("PREFSMITH_API_KEY", "secret")
    with pytest.raises(PrefsmithError, match=message):
        prefsmith.serve(port=0, **options)


def test_command_serves_judges_without_a_model(judge, monkeypatch):
    monkeypatch.setattr(BackgroundServer, "wait", BackgroundServer.stop)
    outcome = run_cli("serve", "--judge", judge.format_spec(), "--port", "0", "--opponents", "3")
    assert outcome.status == 0 and f"Serving {judge.format_spec()} at http://127.0.0.1" in outcome.stdout


def test_server_with_only_judges_needs_no_torch(judge):
    program = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import prefsmith
with prefsmith.serve(judge=sys.argv[1], port=0) as server:
    print(prefsmith.RewardClient(server.url).score_responses("Well?", {[WORST, BEST]}))
"""
    worst_reward, best_reward = json.loads(
        subprocess.check_output([sys.executable, "-c", program, judge.format_spec()])
    )
    assert best_reward > worst_reward


def test_rollouts_of_one_prompt_on_two_ranks_are_ranked_together(judge, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-c", TRAINER_SCRIPT, judge.format_spec("samples=1"), *RESPONSES[:4]]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    _, rewards, unscorable_counts, errors = zip(*sorted(map(json.loads, lines)), strict=True)
    assert rewards[0] + rewards[1] == [*score_group(judge, RESPONSES[:4]), -9]
    assert unscorable_counts == ({}, {"not_text": 1}) and all("only rollout" in error for error in errors)


def test_grpo_step_trains_on_judged_rewards(judge, tiny_reward_model, tmp_path):
    import trl
    from datasets import Dataset
    from transformers import AutoConfig, AutoModelForCausalLM

    judge.answer = create_judge(lambda first, second: first > second)
    policy = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny_reward_model))
    initial_weight = policy.model.norm.weight.clone()
    config = trl.GRPOConfig(
        tmp_path,
        max_steps=1,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=3,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
    )
    dataset = Dataset.from_list([{"prompt": [make_user_message(text)]} for text in ("Why?", "How?")])
    tokenizer = AutoTokenizer.from_pretrained(tiny_reward_model)
    with closing(RewardFunction(judge=judge.format_spec("samples=1"))) as function:
        trainer = trl.GRPOTrainer(policy, function, config, dataset, processing_class=tokenizer)
        trainer.train()
    step_log = trainer.state.log_history[0]
    assert step_log["rewards/prefsmith/mean"] == pytest.approx(0, abs=1e-4)
    assert step_log["rewards/prefsmith/std"] > 0.3 and len(judge.calls) == 2 * 2 * 4
    assert not initial_weight.equal(policy.model.norm.weight)
