"""Recovery from out-of-memory errors in training, validation, feature extraction and scoring."""

import random

import pytest
import torch
from support import build_word_tokenizer, make_pair, needs_gpu, read_jsonl, save_tiny_model

from prefsmith import PrefsmithError, train
from prefsmith.core.settings.training import TrainSettings
from prefsmith.data.row import Row
from prefsmith.model.batch_splitting import BatchSplitter, Microbatch
from prefsmith.model.network import RewardNetwork
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.model.scorer import Scorer
from prefsmith.training.distributed import DistributedContext
from prefsmith.training.examples import to_examples
from prefsmith.training.feature_cache import FeatureExtractor
from prefsmith.training.forward_backward import accumulate_gradients, prepare_training_batch

SETTINGS = {"dtype": "float32", "batch_size": 12, "learning_rate": 1e-3, "validation_share": 0.3}


def generate_pairs(count, max_word_count=20):
    rng = random.Random(0)

    def generate_words():
        return " ".join(str(rng.randrange(900)) for _ in range(rng.randint(2, max_word_count)))

    prompts = [generate_words() for _ in range(count // 2)]
    return [
        make_pair(rng.choice(prompts), generate_words(), generate_words(), weight=rng.uniform(0.5, 2))
        for _ in range(count)
    ]


PAIRS = generate_pairs(40)


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def model_directory(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), request.param, tokenizer=build_word_tokenizer())


def load_examples(model_loader, pairs=PAIRS):
    return list(to_examples([Row("", 1, pair) for pair in pairs], model_loader.renderer, print))


def compute_gradients(network, examples):
    network.classifier.zero_grad()
    settings, distributed = TrainSettings(), DistributedContext()
    batch = prepare_training_batch(network, examples, settings, distributed, {})
    totals = accumulate_gradients(network, batch, settings, distributed)
    return [totals.cpu(), *(parameter.grad.cpu() for parameter in network.classifier.parameters())]


@pytest.fixture
def limit_pass_tokens():
    """Return a function that makes larger passes fail, and returns a list of the failures' token counts.

    With gradients a pass fails at the end of its backward pass, when the layers have accumulated theirs.
    """
    handles = []

    def set_limit(max_token_count):
        failures = []

        def check_pass(module, inputs, output):
            if not isinstance(module, torch.nn.Embedding) or inputs[0].numel() <= max_token_count:
                return

            def raise_error(*_):
                failures.append((inputs[0].numel(), output.requires_grad))
                raise torch.OutOfMemoryError

            if not output.requires_grad:
                raise_error()
            output.register_hook(raise_error)

        handles.append(torch.nn.modules.module.register_module_forward_hook(check_pass))
        return failures

    yield set_limit
    for handle in handles:
        handle.remove()


def test_failures_in_backward_passes_and_validation_leave_training_unchanged(
    tmp_path, model_directory, limit_pass_tokens
):
    expected = train(PAIRS, model_directory, tmp_path / "expected", epochs=3, **SETTINGS).output
    failures = limit_pass_tokens(170)
    actual = train(PAIRS, model_directory, tmp_path / "actual", epochs=3, **SETTINGS).output
    assert {with_gradients for _, with_gradients in failures} == {False, True}
    # The limit is kept, so the 9 steps and their validations do not each fail again.
    assert len(failures) <= 8
    expected_metrics, actual_metrics = (read_jsonl(path / "metrics.jsonl") for path in (expected, actual))
    assert actual_metrics == [pytest.approx(entry, abs=1e-3) for entry in expected_metrics]


def test_gradients_of_earlier_and_failed_passes_are_counted_once(model_directory, limit_pass_tokens):
    model_loader = PretrainedModelLoader(model_directory)
    settings = TrainSettings(dtype="float32", pack_tokens=800)
    network = RewardNetwork(model_loader.load_classifier(torch.float32, 0), settings)
    expected = compute_gradients(network, load_examples(model_loader))
    failures = limit_pass_tokens(100)
    actual = compute_gradients(network, load_examples(model_loader))
    assert len(failures) > 1
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_features_are_unchanged_by_halving(model_directory, limit_pass_tokens):
    model_loader = PretrainedModelLoader(model_directory)
    extractor = FeatureExtractor(model_loader, TrainSettings(dtype="float32", pack_tokens=400))
    expected = extractor.compute_feature_differences(load_examples(model_loader), [0, -1])
    failures = limit_pass_tokens(100)
    actual = extractor.compute_feature_differences(load_examples(model_loader), [0, -1])
    assert failures
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("has_prefix_cache", [False, True])
def test_scores_are_unchanged_by_halving(model_directory, limit_pass_tokens, has_prefix_cache):
    model_loader = PretrainedModelLoader(model_directory)
    scorer = Scorer.from_pretrained(model_loader, TrainSettings(dtype="float32"))
    tokens = [example.tokens for example in load_examples(model_loader)]
    expected = scorer.score_pairs(tokens)
    if has_prefix_cache:
        scorer.prepare_for_serving(0.01)
    failures = limit_pass_tokens(100)
    torch.testing.assert_close(scorer.score_pairs(tokens), expected, atol=1e-4, rtol=0)
    assert failures


@pytest.mark.parametrize(("tune", "message"), [("full", "even with activation checkpointing"), ("head", "")])
def test_input_that_cannot_fit_is_an_error_that_names_its_length(
    tmp_path, model_directory, limit_pass_tokens, tune, message
):
    limit_pass_tokens(100)
    pairs = [*PAIRS, make_pair("1", " ".join(["2"] * 150), "3")]
    with pytest.raises(PrefsmithError, match=f"does not fit.*{message}.*--max-tokens below 153"):
        train(pairs, model_directory, tmp_path / "out", tune=tune, validation_share=0)


def test_single_pair_is_repeated_with_activation_checkpointing(tiny_reward_model):
    model_loader = PretrainedModelLoader(tiny_reward_model)
    network = RewardNetwork(model_loader.load_classifier(torch.float32, 0), TrainSettings(dtype="float32"))
    examples = load_examples(model_loader, PAIRS[:1])
    saved_sizes, max_saved_size = [], float("inf")

    def save_tensor(tensor):
        saved_sizes.append(tensor.nbytes)
        if sum(saved_sizes) > max_saved_size:
            saved_sizes.clear()
            raise torch.OutOfMemoryError
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save_tensor, lambda tensor: tensor):
        expected = compute_gradients(network, examples)
        max_saved_size = sum(saved_sizes) / 2
        saved_sizes.clear()
        torch.testing.assert_close(compute_gradients(network, examples), expected)


def test_cpu_allocation_failure_is_recovered_and_other_errors_propagate():
    microbatches = [Microbatch(range(4), [[0]] * 4)]

    def allocate_for_pass(part):
        torch.empty(2**60 if len(part.batch) > 2 else 1, dtype=torch.uint8)
        return list(part.group_indices)

    assert BatchSplitter(None).run_passes(microbatches, allocate_for_pass) == [[0, 1], [2, 3]]
    with pytest.raises(RuntimeError, match="negative dimension"):
        BatchSplitter(None).run_passes(microbatches, lambda _: torch.empty(-1))
    with pytest.raises(PrefsmithError, match=r"With --shard .* --pack-tokens 2\."):
        BatchSplitter(None, is_sharded=True).run_passes(microbatches, allocate_for_pass)


@needs_gpu
def test_gpu_allocation_failure_gives_the_same_gradients(tmp_path):
    directory = save_tiny_model(tmp_path, tokenizer=build_word_tokenizer(), intermediate_size=8192)
    model_loader = PretrainedModelLoader(directory)
    network = RewardNetwork(model_loader.load_classifier(torch.float32, 0), TrainSettings(dtype="float32"))
    examples = load_examples(model_loader, generate_pairs(64, max_word_count=150))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    expected = compute_gradients(network, examples)
    activation_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    failure_count = torch.cuda.memory_stats()["num_ooms"]
    allowed_bytes = torch.cuda.memory_reserved() + activation_bytes / 3
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    try:
        actual = compute_gradients(network, examples)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failure_count
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
