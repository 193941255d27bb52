"""Optimize a policy against reward models from raw and from curated data, on the demo's synthetic task.

The true quality of a response is known. The pool's annotator often picks the longer response, although filler
adds no quality. The policy is a small model that was trained to imitate the task's generator. Finished seeds
are cached, so the script resumes.
"""

import json
import random
import re
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import prefsmith
from benchmarks.common import (
    FEATURE_CACHE,
    RUNS_DIRECTORY,
    create_parser,
    describe_machine,
    open_figure,
    print_table,
)
from prefsmith.curation.demo.synthetic import (
    _BODIES,
    _FILLER,
    _OPENINGS,
    _QUESTIONS,
    _TASKS,
    _generate_response,
    generate_dataset,
)

RESULTS_DIRECTORY = RUNS_DIRECTORY / "downstream"
POLICY_DIRECTORY = RESULTS_DIRECTORY / "policy"
BEST_OF_N_SIZES = (1, 2, 4, 8, 16, 32, 64)
MAX_COMPLETION_TOKENS = 60
HEAD_SETTINGS = {"tune": "head", "cache": FEATURE_CACHE}
TRL_OPTIONS = {"report_to": "none", "save_strategy": "no", "bf16": False, "gradient_checkpointing": False}
POLICY_SHAPE = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
TASK_BY_PROMPT = {question.format(task): task for question in _QUESTIONS for task in _TASKS}


def compute_quality(prompt, response):
    """Return the generator's quality level, from 0 to 11, ignoring filler. Any other text gets 0."""
    text = re.sub("|".join(map(re.escape, _FILLER)), "", response).strip()
    step = _TASKS[TASK_BY_PROMPT[prompt]]
    for opening_level, openings in enumerate(_OPENINGS):
        for opening in filter(text.startswith, openings):
            body = text.removeprefix(opening).strip()
            for body_level, templates in reversed(list(enumerate(_BODIES))):
                bodies = {
                    template.format(step=step, other=other)
                    for template in templates
                    for other in _TASKS.values()
                }
                if body in bodies:
                    return len(_OPENINGS) * body_level + opening_level
    return 0


def measure_responses(prompts, responses):
    """Return the mean quality and the mean length in characters."""
    qualities = list(map(compute_quality, prompts, responses, strict=True))
    return [np.mean(qualities), np.mean(list(map(len, responses)))]


def generate_response(prompt, rng):
    return _generate_response(TASK_BY_PROMPT[prompt], rng)[1]


def measure_best_of_n(client, prompts, seed):
    """Return the quality and length for each N, over all disjoint sets of N of each prompt's responses."""
    rng = random.Random(seed)
    selected = {size: [] for size in BEST_OF_N_SIZES}
    for prompt in prompts:
        responses = [generate_response(prompt, rng) for _ in range(max(BEST_OF_N_SIZES))]
        rewards = np.array(client.score_responses(prompt, responses))
        for size in BEST_OF_N_SIZES:
            best_indices = rewards.reshape(-1, size).argmax(1) + np.arange(0, len(rewards), size)
            selected[size] += [(prompt, responses[index]) for index in best_indices]
    return [measure_responses(*zip(*selected[size], strict=True)) for size in BEST_OF_N_SIZES]


def train_initial_policy(output_directory):
    rng = random.Random(0)
    prompts = rng.choices(list(TASK_BY_PROMPT), k=40_000)
    rows = [{"prompt": prompt, "completion": " " + generate_response(prompt, rng)} for prompt in prompts]
    word_tokenizer = Tokenizer(models.WordLevel())
    word_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    word_tokenizer.decoder = decoders.Metaspace()
    word_tokenizer.train_from_iterator(
        (row["prompt"] + row["completion"] for row in rows),
        trainers.WordLevelTrainer(special_tokens=["<pad>", "<end>"], show_progress=False),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, pad_token="<pad>", eos_token="<end>")
    torch.manual_seed(0)
    model_config = LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=1, **POLICY_SHAPE)
    model = LlamaForCausalLM(model_config)
    config = SFTConfig(
        output_directory,
        learning_rate=3e-3,
        per_device_train_batch_size=32,
        num_train_epochs=1,
        **TRL_OPTIONS,
    )
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


def measure_policy(trainer, test_prompts):
    prompts, tokenizer = 8 * test_prompts, trainer.processing_class
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    token_ids = trainer.model.eval().generate(
        **inputs, do_sample=True, top_k=0, max_new_tokens=MAX_COMPLETION_TOKENS
    )
    completions = token_ids[:, inputs.input_ids.shape[1] :]
    return measure_responses(prompts, tokenizer.batch_decode(completions, skip_special_tokens=True))


def list_prompts(pairs):
    return sorted({pair.texts[0] for pair in pairs})


def measure_grpo(reward_function, data, step_count, seed):
    """Return the quality and length on the test prompts, before and after GRPO on the pool's prompts."""
    if not (POLICY_DIRECTORY / "model.safetensors").exists():
        train_initial_policy(POLICY_DIRECTORY)
    prompts, test_prompts = list_prompts(data.pool), list_prompts(data.test)
    with tempfile.TemporaryDirectory() as directory:
        config = GRPOConfig(
            directory,
            max_steps=step_count,
            learning_rate=3e-4,
            beta=0.04,
            seed=seed,
            per_device_train_batch_size=32,
            num_generations=8,
            max_completion_length=MAX_COMPLETION_TOKENS,
            **TRL_OPTIONS,
        )
        dataset = Dataset.from_list([{"prompt": prompt} for prompt in prompts])
        trainer = GRPOTrainer(str(POLICY_DIRECTORY), reward_function, config, dataset)
    before = measure_policy(trainer, test_prompts)
    trainer.train()
    return before, measure_policy(trainer, test_prompts)


def measure_seed(options, seed, directory):
    """Return, by reward model, [quality, length] for each N, then before and after GRPO."""
    data = generate_dataset(options.pool, options.gold, 400, seed)
    workspace = directory / "job"
    result = prefsmith.curate(
        data.pool,
        options.model,
        workspace,
        gold=data.gold,
        test=data.test,
        gold_is_random=True,
        **HEAD_SETTINGS,
    )
    prefsmith.train(data.truth, options.model, directory / "true", **HEAD_SETTINGS)
    reward_models = {
        "raw plus gold": workspace / "baselines/raw_plus_gold",
        "gold only": workspace / "baselines/gold_only",
        "curated": result.model,
        "true labels": directory / "true",
    }
    test_prompts = list_prompts(data.test)
    measurements = {}
    for name, path in reward_models.items():
        with prefsmith.serve(path, port=0) as server:
            best_of_n = measure_best_of_n(prefsmith.RewardClient(server.url), test_prompts[::2], seed)
            grpo = measure_grpo(prefsmith.RewardFunction(server.url), data, options.steps, seed)
        measurements[name] = [*best_of_n, *grpo]
    return measurements


def load_or_measure(name, measure):
    """Return the cached result called `name`, or else that of `measure(temporary_directory)`."""
    cache_path = RESULTS_DIRECTORY / f"{name}.json"
    if not cache_path.exists():
        with tempfile.TemporaryDirectory() as directory:
            cache_path.write_text(json.dumps(measure(Path(directory))))
    return json.loads(cache_path.read_text())


def format_cell(measurements):
    qualities, lengths = measurements.T
    return f"{qualities.mean():.1f} ± {qualities.std():.1f}, {lengths.mean():.0f}"


def plot_best_of_n(results, path):
    with open_figure(path, 2) as panels:
        for column, (axes, label) in enumerate(zip(panels, ("True quality", "Characters"), strict=True)):
            for name, measurements in results.items():
                means = measurements[:, : len(BEST_OF_N_SIZES), column].mean(0)
                axes.plot(BEST_OF_N_SIZES, means, marker="o", label=name)
            axes.set(xscale="log", xlabel="Best of N", ylabel=label)
            axes.set_xticks(BEST_OF_N_SIZES, BEST_OF_N_SIZES)
            axes.minorticks_off()
        panels[0].legend(frameon=False)


def main():
    parser = create_parser(__doc__)
    for name, default in (("seeds", 3), ("pool", 1500), ("gold", 100), ("steps", 100)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    runs = [
        load_or_measure(
            f"{Path(options.model).name} {options.pool} {options.gold} {options.steps} {seed}",
            partial(measure_seed, options, seed),
        )
        for seed in range(options.seeds)
    ]
    results = {name: np.array([run[name] for run in runs]) for name in runs[0]}  # [seeds, points, 2]

    point_indices = [*range(0, len(BEST_OF_N_SIZES), 2), -2, -1]
    print(f"{options.model}; {describe_machine('trl')}\n")
    print_table(
        ["Reward model", *(f"Best of {size}" for size in BEST_OF_N_SIZES[::2]), "Before GRPO", "After"],
        [
            [name, *(format_cell(measurements[:, index]) for index in point_indices)]
            for name, measurements in results.items()
        ],
    )
    if options.plot:
        plot_best_of_n(results, options.plot)


if __name__ == "__main__":
    main()
