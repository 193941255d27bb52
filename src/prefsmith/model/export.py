"""Exports a reward model as a transformers sequence classifier, and verifies the saved copy."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import Pair
from prefsmith.core.settings.model import ModelSettings
from prefsmith.model.generic_classifier import get_classifier_class, save_classifier_code
from prefsmith.model.hardware import release_freed_memory
from prefsmith.model.model_parts import get_text_model
from prefsmith.model.network import RewardNetwork
from prefsmith.model.pretrained import PretrainedModelLoader, suppress_transformers_output
from prefsmith.model.rendering import EncodedPair
from prefsmith.model.scorer import Scorer

_REWARD_TOLERANCE = 1e-3
_VERIFICATION_PAIR_COUNT = 2


def export_classifier(
    classifier: Any, model_loader: PretrainedModelLoader, output_directory: Path, pairs: Sequence[Pair]
) -> float:
    """Save `classifier` in float32, reload it in transformers, and return the largest reward difference.

    Rewards are compared on the shortest `pairs`, both unbatched and in a padded batch.

    Raises:
        PrefsmithError: Saving fails, or the reloaded model's rewards differ.
    """
    classifier = classifier.cpu().float()
    renderer = model_loader.renderer
    release_freed_memory()
    # A transformers Trainer that continues from the export would choose its loss by this value.
    classifier.config.problem_type = None
    pairs = sorted(pairs, key=lambda pair: len(str([pair.prompt, pair.chosen, pair.rejected])))
    pairs = pairs[:_VERIFICATION_PAIR_COUNT]
    encoded_pairs = [encoded for encoded in renderer.encode_pairs(pairs) if isinstance(encoded, EncodedPair)]
    settings = ModelSettings(dtype="float32", device="cpu")
    expected = Scorer([RewardNetwork(classifier, settings)]).score_pairs(encoded_pairs).flatten()
    texts = [
        renderer.apply_template(pair.prompt + response, pair.tools)
        for pair in pairs
        for response in (pair.chosen, pair.chosen if pair.status == "unpaired" else pair.rejected)
    ]
    with suppress_transformers_output(), torch.no_grad():
        _save_classifier(classifier, renderer.tokenizer, output_directory)
        trust_remote_code = model_loader.trust_remote_code
        tokenizer = AutoTokenizer.from_pretrained(output_directory, trust_remote_code=trust_remote_code)
        reloaded_model = get_classifier_class(classifier.config).from_pretrained(
            output_directory,
            trust_remote_code=trust_remote_code,
            attn_implementation=classifier.config._attn_implementation,
        )

        def compute_rewards(batch: list[str]) -> torch.Tensor:
            arguments = renderer.get_tokenizer_arguments(batch)
            inputs = tokenizer(**arguments, padding=True, padding_side="right", return_tensors="pt")
            return reloaded_model(**inputs).logits[:, 0]

        unbatched_rewards = torch.cat([compute_rewards([text]) for text in texts])
        actual = torch.stack([unbatched_rewards, compute_rewards(texts)])
    if not torch.allclose(actual, expected, rtol=_REWARD_TOLERANCE, atol=_REWARD_TOLERANCE):
        raise PrefsmithError(
            f"The export was discarded: reloaded in transformers, it gave rewards {actual.tolist()} instead "
            f"of {expected.tolist()}. Please report this with the base model's name."
        )
    return float((actual - expected).abs().max())


def truncate_layers(classifier: Any, layer_count: int) -> None:
    """Keep only the first `layer_count` layers of a decoder that has several exit depths."""
    decoder = get_text_model(classifier)
    decoder.layers = decoder.layers[:layer_count]
    config = classifier.config.get_text_config()
    config.num_hidden_layers = layer_count
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layer_count]


def _save_classifier(classifier: Any, tokenizer: Any, output_directory: Path) -> None:
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        save_classifier_code(classifier, output_directory)
        classifier.save_pretrained(output_directory)
        tokenizer.save_pretrained(output_directory)
    except Exception as error:  # safetensors and tokenizers do not raise OSError for a full disk.
        raise PrefsmithError(f"Cannot save the model: {error}. Check the free space on the disk.") from error
    # safetensors creates files with mode 0600. config.json has the mode that the umask gives.
    for weights_path in output_directory.glob("*.safetensors"):
        shutil.copymode(output_directory / "config.json", weights_path)
