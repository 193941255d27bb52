"""A sequence classifier for the decoder families for which transformers has none, such as Gemma 4."""

from functools import cache
from pathlib import Path
from typing import Any

import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForSequenceClassification,
)
from transformers.modeling_layers import GenericForSequenceClassification

_AUTO_CLASS_NAME = "AutoModelForSequenceClassification"
_MODULE_NAME = "modeling_prefsmith"
_MODULE_SOURCE = '''\
"""The standard transformers classifier head, on a family that has no classifier class."""

from transformers.modeling_layers import GenericForSequenceClassification
from {config_class.__module__} import {config_class.__name__}
from {base_class.__module__} import {base_class.__name__}


class {name}(GenericForSequenceClassification, {base_class.__name__}):
    config_class = {config_class.__name__}
    base_model_prefix = {base_class.__name__}.base_model_prefix
'''


def get_classifier_class(config: Any) -> Any:
    """Return the class whose `from_pretrained` loads a model with `config` as a sequence classifier."""
    return (
        _create_classifier_class(config.__class__)
        if _is_generic(config)
        else AutoModelForSequenceClassification
    )


def has_native_class(class_reference: str) -> bool:
    """Whether the classifier in an `auto_map` can be built without running the checkpoint's code."""
    module_name, _, class_name = class_reference.rpartition(".")
    return module_name == _MODULE_NAME or hasattr(transformers, class_name)


def create_random_classifier(config: Any, **options: Any) -> Any:
    """Return a classifier with newly initialized weights. `options` are those of `from_config`."""
    if _is_generic(config):
        return _create_classifier_class(config.__class__)._from_config(config, **options)
    return AutoModelForSequenceClassification.from_config(config, **options)


def save_classifier_code(classifier: Any, output_directory: Path) -> None:
    """If transformers lacks the class of `classifier`, write it and name it in the config.

    transformers runs that file with `trust_remote_code`. prefsmith never does, and builds the class itself.
    """
    if _is_generic(classifier.config):
        classifier_class = type(classifier)
        source = _MODULE_SOURCE.format(
            name=classifier_class.__name__,
            config_class=classifier_class.config_class,
            base_class=classifier_class.__bases__[1],
        )
        (output_directory / f"{_MODULE_NAME}.py").write_text(source, encoding="utf-8")
        # Entries from the base model would run that repository's code.
        classifier.config.auto_map = {_AUTO_CLASS_NAME: f"{_MODULE_NAME}.{classifier_class.__name__}"}


def _is_generic(config: Any) -> bool:
    custom_class = getattr(config, "auto_map", {}).get(_AUTO_CLASS_NAME, _MODULE_NAME)
    if custom_class.partition(".")[0] != _MODULE_NAME or config.is_encoder_decoder:
        return False
    is_decoder = any(type(part) in MODEL_FOR_CAUSAL_LM_MAPPING for part in (config, config.get_text_config()))
    has_base_model = type(config).__module__.startswith("transformers.") and type(config) in MODEL_MAPPING
    if not (is_decoder and has_base_model):
        return False
    # Loading the saved file can register its class with transformers.
    registered_class = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    return registered_class is None or not registered_class.__module__.startswith("transformers.")


@cache
def _create_classifier_class(config_class: type) -> Any:
    base_class = next(
        parent
        for parent in MODEL_MAPPING[config_class].__mro__
        if parent.__name__.endswith("PreTrainedModel")
    )
    # With this name and these weights, the model will load natively if transformers adds the class.
    name = f"{config_class.__name__.removesuffix('Config')}ForSequenceClassification"
    # transformers reads the source of a class's module to learn what the class supports.
    attributes: dict[str, Any] = {"__module__": base_class.__module__}
    attributes |= {"config_class": config_class, "base_model_prefix": base_class.base_model_prefix}
    return type(name, (GenericForSequenceClassification, base_class), attributes)
