"""The baselines of the speed benchmark. Each takes a `Workload` and returns (seconds, rewards or None)."""

from functools import cache
from itertools import accumulate, batched, chain
from time import perf_counter

import torch
from transformers import AttentionInterface, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.model.workload import to_conversations

PAIRS_PER_BATCH = 32
LEARNING_RATE = 2e-5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_model(directory, dtype, is_packed):
    """Return the model and the tokenizer in `directory`."""
    AttentionInterface.register("within_sequences", compute_packed_attention)
    model = AutoModelForSequenceClassification.from_pretrained(
        directory, dtype=dtype, attn_implementation="within_sequences" if is_packed else None
    )
    return model.to(DEVICE), AutoTokenizer.from_pretrained(directory)


# Scoring changes no weights, so the trials of one baseline share a model.
load_frozen_model = cache(load_model)


def load_trainable_model(workload, is_packed):
    """Return the model and the tokenizer. The trained weights are float32, and adapters are prefsmith's."""
    if workload.tune == "full":
        return load_model(workload.model, torch.float32, is_packed)
    # Imported here, so that the start-up time of a baseline includes nothing of prefsmith.
    from prefsmith.core.settings.training import TrainSettings
    from prefsmith.training.lora import add_adapters

    model, tokenizer = load_model(workload.model, workload.dtype, is_packed)
    add_adapters(model, TrainSettings().lora_rank, seed=0)
    return model, tokenizer


def score_with_transformers(workload, batch_size):
    """Score length-sorted, padded batches."""
    # cuDNN's attention builds a plan for each input shape, and every batch has a different shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model, tokenizer = load_frozen_model(workload.model, workload.dtype, is_packed=False)
    conversations = to_conversations(workload.read_rows())
    start = perf_counter()
    sequences = tokenizer.apply_chat_template(conversations)["input_ids"]
    order = torch.tensor(list(map(len, sequences))).argsort()
    batch_rewards = []
    with torch.inference_mode():
        for indices in order.split(batch_size):
            batch = [torch.tensor(sequences[index]) for index in indices.tolist()]
            token_ids = torch.nn.utils.rnn.pad_sequence(
                batch, batch_first=True, padding_value=tokenizer.pad_token_id
            )
            # A causal model needs no mask for right padding, so attention can use its fastest kernel.
            output = model(token_ids.to(DEVICE, non_blocking=True), use_cache=False)
            batch_rewards.append(output.logits[:, 0])
    rewards = torch.cat(batch_rewards).cpu()[order.argsort()].tolist()
    return perf_counter() - start, rewards


def compute_packed_attention(module, query, key, value, mask, scaling, lengths, offsets, **_):
    """Attend within each packed sequence, as flash-attn does for OpenRLHF, with torch's own kernels."""
    if query.is_cuda and value.dtype == torch.bfloat16:
        states = [tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value)]
        layout = offsets, offsets, max(lengths), max(lengths)
        outputs = torch.ops.aten._flash_attention_forward(*states, *layout, 0.0, True, False, scale=scaling)
        return outputs[0][None], None
    sequences = zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [attend(*states, is_causal=True, scale=scaling, enable_gqa=True) for states in sequences]
    return torch.cat(outputs, 2).transpose(1, 2), None


def compute_packed_rewards(model, sequences):
    lengths = list(map(len, sequences))
    token_ids = torch.tensor([list(chain.from_iterable(sequences))]).to(DEVICE, non_blocking=True)
    positions = torch.cat(list(map(torch.arange, lengths)))[None].to(DEVICE, non_blocking=True)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(DEVICE, non_blocking=True)
    output = model.base_model(
        token_ids, position_ids=positions, use_cache=False, lengths=lengths, offsets=offsets
    )
    return model.score(output.last_hidden_state[0, offsets[1:] - 1])[:, 0].float()


def score_packed(workload, batch_size):
    """Score packed sequences, without prefix sharing."""
    model, tokenizer = load_frozen_model(workload.model, workload.dtype, is_packed=True)
    conversations = to_conversations(workload.read_rows())
    start = perf_counter()
    sequences = tokenizer.apply_chat_template(conversations)["input_ids"]
    with torch.inference_mode():
        batch_rewards = [compute_packed_rewards(model, batch) for batch in batched(sequences, batch_size)]
        rewards = torch.cat(batch_rewards).tolist()
    return perf_counter() - start, rewards


def train_packed(workload, micro_batch_size):
    """Train on packed sequences, without prefix sharing."""
    model, tokenizer = load_trainable_model(workload, is_packed=True)
    conversations = to_conversations(workload.read_rows())
    start = perf_counter()
    sequences = tokenizer.apply_chat_template(conversations)["input_ids"]
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    for batch in batched(sequences, 2 * PAIRS_PER_BATCH):
        for micro_batch in batched(batch, 2 * micro_batch_size):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=workload.dtype == "bfloat16"):
                rewards = compute_packed_rewards(model, micro_batch)
            loss = torch.nn.functional.softplus(rewards[1::2] - rewards[::2]).sum() / PAIRS_PER_BATCH
            loss.backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert gradient_norm.isfinite()
    return perf_counter() - start, None


def train_with_trl(workload, micro_batch_size=None, save=False):
    """Train with `RewardTrainer`.

    Without `micro_batch_size`, use TRL's default micro-batch size, row order and activation checkpointing.
    """
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    tuned_options = {}
    if micro_batch_size:
        torch.backends.cuda.enable_cudnn_sdp(False)
        tuned_options = {"gradient_checkpointing": False, "train_sampling_strategy": "group_by_length"}
    micro_batch_size = micro_batch_size or 8
    config = RewardConfig(
        output_dir=workload.scratch_directory / "trl",
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=PAIRS_PER_BATCH // micro_batch_size,
        learning_rate=LEARNING_RATE,
        num_train_epochs=1,
        max_length=None,
        bf16=workload.dtype == "bfloat16",
        use_cpu=DEVICE == "cpu",
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **tuned_options,
    )
    model, tokenizer = load_trainable_model(workload, is_packed=False)
    rows = [
        {key: row[key] for key in ("prompt", "chosen", "rejected")}
        | {"length": max(len(str(conversation)) for conversation in to_conversations([row]))}
        for row in workload.read_rows()
    ]
    start = perf_counter()
    trainer = RewardTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    seconds = perf_counter() - start
    if save:
        trainer.save_model()
    return seconds, None
