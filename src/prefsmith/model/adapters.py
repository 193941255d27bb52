"""Reads a PEFT adapter, and merges it into its base model."""

import json
import warnings
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.extras import import_extra

_KEY_PREFIX = "base_model.model."
_HEAD_NAMES = {"score", "classifier"}
# With these LoRA options, one weight gets different updates at different positions or depths.
_UNMERGEABLE_OPTIONS = ("alora_invocation_tokens", "layer_replication")
# The keys of an adapter's own config.json, as OpenRLHF saves it, that its base model's config lacks.
_REWARD_CONFIG_KEYS = ("value_head_prefix", "normalize_reward", "mean", "std")


class Adapter:
    """The files of an adapter in a directory or on the Hub."""

    def __init__(self, name: str, config_path: str) -> None:
        self.name = name
        self.config_path = config_path
        self._config = json.loads(Path(config_path).read_bytes())
        self.base_name: str = self._config.get("base_model_name_or_path") or ""
        self.base_revision: str | None = self._config.get("revision")
        self.has_tokenizer = self._find_file("tokenizer_config.json") is not None
        model_config_path = self._find_file("config.json")
        self._model_config = json.loads(Path(model_config_path).read_bytes()) if model_config_path else {}

    @classmethod
    def from_pretrained(cls, name: str) -> Adapter | None:
        """Return None if `name` is not an adapter."""
        config_path = find_adapter_config_file(name)
        return cls(name, config_path) if config_path else None

    def update_config(self, config: Any, tokenizer: Any) -> None:
        """Make the base model's `config` describe the merged model."""
        # The base model's reward statistics do not apply to the merged model.
        for key in ("mean", "std"):
            vars(config).pop(key, None)
        config.update(
            {key: self._model_config[key] for key in _REWARD_CONFIG_KEYS if key in self._model_config}
        )
        saved_modules = self._config.get("modules_to_save") or ()
        if self._config.get("task_type") == "SEQ_CLS" or not _HEAD_NAMES.isdisjoint(saved_modules):
            config.architectures = [
                f"{type(config).__name__.removesuffix('Config')}ForSequenceClassification"
            ]
            config.num_labels = 1
        text_config = config.get_text_config()
        if self.has_tokenizer:
            text_config.vocab_size = max(text_config.vocab_size, len(tokenizer))
            # Trainers copy this id to the config, which sets the pooling position and is not saved.
            if tokenizer.pad_token_id is not None:
                text_config.pad_token_id = tokenizer.pad_token_id

    def merge_into(self, model: Any, config: Any, untrained_keys: set[str]) -> set[str]:
        """Merge the adapter into `model`, and return those of `untrained_keys` that it does not hold.

        Args:
            config: The result of `update_config`.

        Raises:
            PrefsmithError: The adapter cannot be merged, or its weights do not match `model`.
        """
        peft = import_extra("peft", f"The adapter {self.name}")
        peft_config = peft.PeftConfig.from_pretrained(self.name)
        unmergeable_features = [option for option in _UNMERGEABLE_OPTIONS if self._config.get(option)]
        if peft_config.is_prompt_learning or peft_config.is_adaption_prompt:
            unmergeable_features.append(self._config["peft_type"])
        if unmergeable_features:
            raise PrefsmithError(
                f"The adapter {self.name} uses {unmergeable_features[0]}, and cannot be merged into its base "
                "model. Score with PEFT, and pass the scores to `eval --scores` or `curate --filter-scores`."
            )
        shapes = {
            key.removeprefix(_KEY_PREFIX).replace(".base_layer.", "."): weight.shape
            for key, weight in peft.load_peft_weights(self.name, device="cpu").items()
        }
        self._resize_embeddings(model, config.get_text_config(), shapes)
        # OpenRLHF gives the head another name than transformers does.
        head_name = getattr(config, "value_head_prefix", "score") if hasattr(model, "score") else "score"
        _rename_module(model, "score", head_name)
        untrained_keys = {key.replace("score.", f"{head_name}.") for key in untrained_keys}
        for key in untrained_keys & shapes.keys():
            if shapes[key] != (expected_shape := model.get_parameter(key).shape):
                raise PrefsmithError(
                    f"{self.name} is not a one-label reward model: its {key} has the shape "
                    f"{list(shapes[key])} instead of {list(expected_shape)}."
                )
        # A task's wrapper requires that task's head. A new head has no weights to load.
        has_saved_head = any(key.split(".")[0] in _HEAD_NAMES for key in shapes.keys() & model.state_dict())
        peft_config.task_type = "SEQ_CLS" if has_saved_head else None
        if not has_saved_head:
            peft_config.modules_to_save = list({*(peft_config.modules_to_save or ())} - _HEAD_NAMES) or None
        # PEFT's warnings concern saving the adapter again.
        with warnings.catch_warnings(action="ignore"):
            peft_model = peft.get_peft_model(model, peft_config)
            load_result = peft_model.load_adapter(self.name, "default", torch_device="cpu")
            unused_keys = [key for key in load_result.unexpected_keys if "lm_head" not in key]
            if mismatched_keys := [*load_result.missing_keys, *unused_keys]:
                raise PrefsmithError(
                    f"The weights of the adapter {self.name} do not match its base model {self.base_name}, "
                    f"for example {mismatched_keys[0]}. Check base_model_name_or_path in adapter_config.json."
                )
            peft_model.merge_and_unload()
        _rename_module(model, head_name, "score")
        vars(model).pop("peft_config", None)
        model.requires_grad_()
        return untrained_keys - shapes.keys()

    def _resize_embeddings(self, model: Any, text_config: Any, shapes: dict[str, Any]) -> None:
        """Add rows for the adapter's tokens. Raise if one that can occur in an input has no trained row."""
        embeddings = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is embeddings)
        saved_shape = shapes.get(f"{name}.weight") or shapes.get(f"{name}.token_adapter.weight")
        row_count = saved_shape[0] if saved_shape else text_config.vocab_size
        trained_ids = self._config.get("trainable_token_indices") or []
        if isinstance(trained_ids, dict):
            trained_ids = trained_ids.get(name.rpartition(".")[2], [])
        new_ids = range(row_count if saved_shape else embeddings.num_embeddings, text_config.vocab_size)
        if untrained_ids := set(new_ids) - {text_config.pad_token_id, *trained_ids}:
            raise PrefsmithError(
                f"The tokenizer of {self.name} adds token {min(untrained_ids)}, whose embedding is not in "
                "the adapter and would be random. Save the adapter with save_embedding_layers=True."
            )
        model.resize_token_embeddings(row_count, mean_resizing=False)

    def _find_file(self, file_name: str) -> str | None:
        return cached_file(self.name, file_name, _raise_exceptions_for_missing_entries=False)


def _rename_module(model: Any, name: str, new_name: str) -> None:
    if name != new_name:
        model.add_module(new_name, model.get_submodule(name))
        delattr(model, name)
