"""Loads a pretrained model from a local directory or from the Hub."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath, hash_file
from prefsmith.core.gc_control import pause_garbage_collection
from prefsmith.core.settings.model import DtypeName, ModelSettings
from prefsmith.model.adapters import Adapter
from prefsmith.model.chat_templates import freeze_template_date, strip_final_newline
from prefsmith.model.checkpoint_checks import check_head_keys, check_missing_keys, check_model_path
from prefsmith.model.custom_code import load_custom_class, restore_unsaved_buffers
from prefsmith.model.generic_classifier import get_classifier_class, has_native_class
from prefsmith.model.rendering import Renderer
from prefsmith.model.training_input import (
    TextPairRenderer,
    create_trained_renderer,
    find_custom_class_reference,
    get_pooling_pad_token_id,
    is_classifier,
    is_reward_model,
)

# Part of a reward model's fingerprint. Increment it when the input or pooling of trained models changes.
_TRAINED_INPUT_VERSION = 2


class PretrainedModelLoader:
    """Loads a model's config and tokenizer immediately, which is fast, and its weights on request."""

    def __init__(self, name: StrPath, settings: ModelSettings | None = None) -> None:
        settings = settings or ModelSettings()
        self.trust_remote_code = settings.trust_remote_code
        self.name = str(Path(name).expanduser())
        self.has_trained_head = False  # Set by `load_classifier`.
        check_model_path(name)
        with self._translate_loading_errors():
            self._adapter = Adapter.from_pretrained(self.name)
            self._base_name = self._adapter.base_name if self._adapter else self.name
            base_options = {"revision": self._adapter.base_revision} if self._adapter else {}
            self._base_options: dict[str, Any] = base_options | {"trust_remote_code": self.trust_remote_code}
            if self._adapter:
                self._check_base_model()
            self.config = AutoConfig.from_pretrained(self._base_name, **self._base_options)
            self.custom_class_reference = self._find_custom_class_reference()
            if self._adapter and self._adapter.has_tokenizer:
                tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
            else:
                tokenizer = AutoTokenizer.from_pretrained(self._base_name, **self._base_options)
            if self._adapter:
                self._adapter.update_config(self.config, tokenizer)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise PrefsmithError(f"{name} has no tokenizer. Save the tokenizer in the model directory.")
        text_config = self.config.get_text_config()
        context_length = getattr(text_config, "max_position_embeddings", None) or sys.maxsize
        # Encoders reserve some positions, which only `tokenizer.model_max_length` accounts for.
        if tokenizer.cls_token or context_length == sys.maxsize:
            context_length = min(context_length, tokenizer.model_max_length)
        if settings.max_tokens and settings.max_tokens > context_length:
            raise PrefsmithError(
                f"--max-tokens {settings.max_tokens} exceeds the context length of {name}. "
                f"Use at most {context_length}."
            )
        self.has_chat_template = bool(tokenizer.chat_template)
        token_limit = settings.get_token_limit(context_length)
        trained_renderer = None
        with self._translate_loading_errors():
            if is_reward_model(self.config):
                trained_renderer = create_trained_renderer(self.config, tokenizer, token_limit)
            elif not is_classifier(self.config):
                freeze_template_date(tokenizer)
                strip_final_newline(tokenizer)
            self.renderer = trained_renderer or Renderer(tokenizer, token_limit)
        self._is_input_format_known = trained_renderer is not None
        self._saved_reasoning = getattr(self.config, "reward_reasoning", None)
        self.renderer.reasoning = settings.reasoning or self._saved_reasoning

    @property
    def fingerprint(self) -> str:
        """A cache key for results that are stored by their messages."""
        is_default = self.renderer.reasoning == self._saved_reasoning
        return self.weights_fingerprint + ("" if is_default else f" reasoning-{self.renderer.reasoning}")

    @cached_property
    def weights_fingerprint(self) -> str:
        """A cache key for results that `--reasoning` cannot change, such as those stored by their tokens."""
        parts = [_compute_fingerprint(self._base_name, "config.json", self._base_options.get("revision"))]
        if self._adapter:
            parts.append(_compute_fingerprint(self.name, "adapter_config.json"))
        if self._is_input_format_known:
            parts.append(f"input-v{_TRAINED_INPUT_VERSION}")
        return " ".join(parts)

    def choose_dtype_name(self, settings: ModelSettings) -> DtypeName:
        """Return `settings.dtype`, with "auto" resolved to float32 for a model fine-tuned in float32.

        A short fine-tuning run changes the weights by less than the resolution of bfloat16.
        """
        if settings.dtype == "auto" and getattr(self.config, "tuned_in", None) == "float32":
            return "float32"
        return settings.dtype

    def load_classifier(self, dtype: torch.dtype | str, head_seed: int | None) -> Any:
        """Load the model as a one-label sequence classifier.

        Args:
            head_seed: For training, the seed that initializes a missing head. None requires a trained head.

        Raises:
            PrefsmithError: The model cannot be loaded or lacks weights, or its input format is unknown.
        """
        is_training = head_seed is not None
        if is_training:
            self._check_can_train()
        elif self.custom_class_reference:
            self._check_input_format()
            return self._load_custom_head_model(dtype)
        with self._translate_loading_errors(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(head_seed or 0)
            classifier, loading_info = self._load_weights(
                get_classifier_class(self.config),
                dtype,
                num_labels=1,
                ignore_mismatched_sizes=True,
                key_mapping=self._head_key_mapping,
            )
            untrained_keys = {
                *loading_info["missing_keys"],
                *(key for key, *_ in loading_info["mismatched_keys"]),
            }
            backbone_prefix = f"{classifier.base_model_prefix}."
            check_missing_keys(
                self.name,
                [key for key in untrained_keys if key.startswith(backbone_prefix) and "pooler" not in key],
            )
            if self._adapter:
                get_head(classifier).float()
                untrained_keys = self._adapter.merge_into(classifier, self.config, untrained_keys)
                classifier.config.get_text_config().pad_token_id = get_pooling_pad_token_id(self.config)
            # In training, the config must agree with the tokenizer that is exported with it.
            if is_training or get_pooling_pad_token_id(self.config) is None:
                self._sync_pad_token(classifier)
            if isinstance(self.renderer, TextPairRenderer):
                self.renderer.configure_classifier(classifier)
        if is_training:
            self._configure_export(classifier)
        else:
            check_head_keys(self.name, untrained_keys, loading_info["unexpected_keys"])
            self._check_input_format()
        self.has_trained_head = not untrained_keys
        if untrained_keys:
            # Near zero, so that training does not begin by unlearning random preferences.
            head = get_head(classifier).float()
            generator = torch.Generator().manual_seed(head_seed or 0)
            head.weight.data.normal_(std=0.1 / head.in_features**0.5, generator=generator)
        return classifier.eval()

    def _load_weights(self, model_class: Any, dtype: torch.dtype | str, **options: Any) -> tuple[Any, Any]:
        """Return the model without any adapter, and transformers' report on its keys."""
        model, loading_info = model_class.from_pretrained(
            self._base_name,
            dtype=dtype,
            attn_implementation=self._attention_implementation,
            output_loading_info=True,
            **self._base_options | options,
        )
        if not type(model).__module__.startswith("transformers."):
            restore_unsaved_buffers(model)
        return model, loading_info

    def _load_custom_head_model(self, dtype: torch.dtype | str) -> Any:
        with self._translate_loading_errors():
            config = AutoConfig.from_pretrained(self._base_name, **self._base_options)
            model, loading_info = self._load_weights(self._load_custom_class(), dtype, config=config)
            untrained_keys = set(loading_info["missing_keys"])
            if self._adapter:
                untrained_keys = self._adapter.merge_into(model, self.config, untrained_keys)
        check_missing_keys(self.name, untrained_keys)
        check_head_keys(self.name, (), loading_info["unexpected_keys"])
        return model.eval()

    @property
    def _head_key_mapping(self) -> dict[str, str] | None:
        """Renames OpenRLHF's head to the one of a transformers decoder."""
        # Checkpoints from before `value_head_prefix` was saved have the earlier default.
        default_name = "value_head" if hasattr(self.config, "normalize_reward") else "score"
        head_name = getattr(self.config, "value_head_prefix", default_name)
        return None if head_name == "score" else {rf"^{re.escape(head_name)}\.": "score."}

    def _configure_export(self, classifier: Any) -> None:
        # Training invalidates the stored reward statistics.
        for name in ("mean", "std"):
            vars(classifier.config).pop(name, None)
        if self._head_key_mapping and not self._adapter:
            classifier.config.value_head_prefix = "score"
            # `save_pretrained` would restore the head's original name, which transformers cannot load.
            conversions = classifier._weight_conversions
            classifier._weight_conversions = [
                item for item in conversions if "score." not in item.target_patterns
            ]
        if self.renderer.reasoning:
            classifier.config.reward_reasoning = self.renderer.reasoning

    def _find_custom_class_reference(self) -> str:
        """Return the `auto_map` value of the model's own reward class, or "" if it needs none."""
        reference = find_custom_class_reference(self.config)
        if not reference or has_native_class(reference):
            return ""
        if not self.trust_remote_code:
            raise PrefsmithError(
                f"{self.name} computes its rewards with its own code, {reference}. "
                "To run that code, give --trust-remote-code."
            )
        return reference

    def _check_base_model(self) -> None:
        try:
            check_model_path(self._base_name)
            if find_adapter_config_file(self._base_name, revision=self._base_options["revision"]):
                raise PrefsmithError(f"{self._base_name} holds an adapter too.")
        except PrefsmithError as error:
            raise PrefsmithError(
                f"{self.name} is an adapter, and its base model {self._base_name!r} cannot be loaded. "
                f"Correct base_model_name_or_path in its adapter_config.json. {error}"
            ) from None

    def _load_custom_class(self) -> Any:
        with self._translate_loading_errors():
            revision = self._base_options.get("revision")
            return load_custom_class(self.custom_class_reference, self._base_name, revision)

    def _check_can_train(self) -> None:
        if self.custom_class_reference and not any(
            "ForSequenceClassification" in parent.__name__ for parent in self._load_custom_class().__mro__
        ):
            raise PrefsmithError(
                f"{self.name} has its own kind of head, which prefsmith can score but not train. Train from "
                "another --model. `curate` can use this one as --filter-model."
            )

    def _check_input_format(self) -> None:
        if not is_reward_model(self.config):
            raise PrefsmithError(
                f"The input format and pooling of {self.name} are unknown: its config.json has architectures="
                f"{self.config.architectures} and {self.config.num_labels} labels. If it was trained as a "
                "transformers classifier, name its ForSequenceClassification class there and set "
                "num_labels to 1."
            )
        if not self._is_input_format_known:
            raise PrefsmithError(
                f"The input format of {self.name} is unknown: it has no chat template for user and assistant "
                "messages. Save the format that it was trained on as chat_template.jinja in its directory."
            )

    def check_can_generate(self) -> None:
        if is_classifier(self.config):
            raise PrefsmithError(f"{self.name} is a classifier. Give a chat model, or run it with `score`.")

    def load_language_model(self, dtype: torch.dtype) -> Any:
        with self._translate_loading_errors():
            model, loading_info = self._load_weights(AutoModelForCausalLM, dtype)
            if self._adapter:
                self._adapter.merge_into(model, self.config, set())
        if missing_keys := loading_info["missing_keys"]:
            raise PrefsmithError(
                f"{self.name} lacks weights, such as {min(missing_keys)}. Pass a chat model."
            )
        # The caller samples each token, so the model's default penalties and samplers must not apply.
        model.generation_config = GenerationConfig(pad_token_id=0)
        return model.eval()

    @property
    def _attention_implementation(self) -> str | None:
        # Only the eager implementation applies Gemma 2's soft-capping of attention logits.
        return "eager" if getattr(self.config.get_text_config(), "attn_logit_softcapping", None) else None

    def _sync_pad_token(self, classifier: Any) -> None:
        pad_token_id = self.renderer.tokenizer.pad_token_id
        if pad_token_id >= classifier.get_input_embeddings().num_embeddings:
            classifier.resize_token_embeddings(pad_token_id + 1, mean_resizing=False)
        classifier.config.get_text_config().pad_token_id = pad_token_id
        # The row at `padding_idx` gets no gradient, and the previous pad token may occur in every chat.
        if (embeddings := classifier.get_input_embeddings()).padding_idx is not None:
            embeddings.padding_idx = pad_token_id

    @contextmanager
    def _translate_loading_errors(self) -> Iterator[None]:
        try:
            with suppress_transformers_output(), pause_garbage_collection():
                yield
        except PrefsmithError:
            raise
        except Exception as error:  # transformers, the Hub client and weight formats raise different types.
            cause = str(error).strip().partition("\n")[0]
            if "trust_remote_code" in str(error):
                raise PrefsmithError(
                    f"{self.name} requires custom code. To run that code, give --trust-remote-code."
                ) from error
            if not Path(self.name).exists():
                cause = f"it is not a local directory, and loading it from the Hub failed. {cause}"
            raise PrefsmithError(
                f"Cannot load the model {self.name}: {cause} Pass a model directory or a Hub id."
            ) from error


def load_policy_renderer(name: StrPath, trust_remote_code: bool) -> Renderer:
    """Return the renderer of the model `name`. A tokenizer with a chat template needs no model config."""
    try:
        return PretrainedModelLoader(name, ModelSettings(trust_remote_code=trust_remote_code)).renderer
    except PrefsmithError as error:
        path = Path(name).expanduser()
        # Without a cause, the name was rejected before loading, and must not be sent to the Hub.
        if not path.is_dir() and error.__cause__ is None:
            raise
        with suppress(Exception), suppress_transformers_output():
            tokenizer = AutoTokenizer.from_pretrained(str(path), trust_remote_code=trust_remote_code)
            if tokenizer.chat_template:
                freeze_template_date(tokenizer)
                strip_final_newline(tokenizer)
                return Renderer(tokenizer, sys.maxsize)
        raise PrefsmithError(
            f"--policy needs a model, or a tokenizer with a chat template. {error}"
        ) from error


def _compute_fingerprint(name: str, config_file_name: str, revision: str | None = None) -> str:
    """Return the Hub commit of `name`, or the hashes of the files in its directory."""
    if Path(name).is_dir():
        return " ".join(hash_file(file)[:16] for file in sorted(Path(name).iterdir()) if file.is_file())
    return f"{name}@{Path(str(cached_file(name, config_file_name, revision=revision))).parent.name}"


def get_head(classifier: Any) -> nn.Linear:
    """Return the last linear layer with one output, which computes the reward."""
    linear_layers = (module for module in classifier.modules() if isinstance(module, nn.Linear))
    if not (candidates := [layer for layer in linear_layers if layer.out_features == 1]):
        raise PrefsmithError(f"{type(classifier).__name__} has no linear layer with one output to train.")
    return candidates[-1]


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Hide the expected warning about a new head, and the progress bars for loading and saving."""
    previous_verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    previous_hook = transformers_logging.set_tqdm_hook(
        lambda create_bar, args, kwargs: create_bar(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_verbosity(previous_verbosity)
        transformers_logging.set_tqdm_hook(previous_hook)
