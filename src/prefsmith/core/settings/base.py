"""The base class of all settings, and field types that parse command-line values."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Self, Union, dataclass_transform, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from prefsmith.core.errors import PrefsmithError

# The parameter type of a `BeforeValidator` becomes the type of the keyword argument in `__init__.pyi`.


def _to_mapping(value: Mapping[str, str] | list[str] | str) -> Any:
    """Parse KEY=VALUE strings into a dict. One string can hold several items, separated by commas."""
    if not isinstance(value, str | list):
        return value
    texts = [value] if isinstance(value, str) else value
    items = [item.partition("=") for text in texts for item in re.split(r",(?=[^,=]+=)", str(text))]
    if not all(key and item_value for key, _, item_value in items):
        raise ValueError("write it as KEY=VALUE")
    return {key.strip(): item_value.strip() for key, _, item_value in items}


def _to_list(value: Sequence[str | PathLike[str]] | str | PathLike[str]) -> Any:
    """Wrap a single value in a list and drop empty strings, so that "" clears a workspace's stored list."""
    items = [value] if isinstance(value, str | Path) else value
    return [item for item in items if item != ""] if isinstance(items, list | tuple) else items


def _to_input_name(value: str | PathLike[str]) -> Any:
    return str(value) if isinstance(value, Path) else value


LOCATION_VALIDATOR = BeforeValidator(_to_input_name)
StringList = Annotated[list[str], BeforeValidator(_to_list)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
UserPaths = Annotated[list[UserPath], BeforeValidator(_to_list)]
# A path, or a name such as a Hub id or a URL.
InputName = Annotated[str, LOCATION_VALIDATOR]
InputNames = Annotated[list[InputName], BeforeValidator(_to_list)]
StringMapping = Annotated[dict[str, str], BeforeValidator(_to_mapping)]


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass

    # Under pydantic's own, type checkers miss the positional default in `Field(0)` and require the field.
    @dataclass_transform(kw_only_default=True)
    class _SettingsMetaclass(ModelMetaclass): ...
else:
    _SettingsMetaclass = type(BaseModel)


class Settings(BaseModel, metaclass=_SettingsMetaclass):
    """Immutable, validated settings. Each field is a keyword argument and a command-line flag."""

    # Without validate_default, a float default of 1 would be reloaded as 1.0 and look like a change.
    model_config = ConfigDict(
        validate_default=True, extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        """Validate `values`. Raise `PrefsmithError` with the flag and the cause of every invalid value."""
        try:
            return cls(**values)
        except ValidationError as error:
            messages = (_format_validation_error(details, cls.model_fields) for details in error.errors())
            raise PrefsmithError("; ".join(messages) + ".") from None

    def select_fields(self, settings_class: type[Settings], **overrides: Any) -> dict[str, Any]:
        """Return the values of the fields that `settings_class` declares, updated with `overrides`."""
        return self.model_dump(include=set(settings_class.model_fields)) | overrides


def is_location_type(annotation: Any) -> bool:
    """Return whether a value of this type can name a local file: a `Path`, an `InputName` or a list."""
    return any(part in (Path, LOCATION_VALIDATOR) for part in iter_type_parts(annotation))


def iter_type_parts(annotation: Any) -> Iterator[Any]:
    """Yield the types and the `Annotated` metadata in `annotation`, outermost first."""
    origin = get_origin(annotation)
    if origin not in (Annotated, Union, UnionType):
        yield origin or annotation
    for argument in get_args(annotation):
        yield from iter_type_parts(argument)


def to_field_name(name: str) -> str:
    """Return "batch_size" for "batch-size", "--batch-size" and "batch_size"."""
    return name.lstrip("-").replace("-", "_")


def format_suggestion(name: str, known_names: Collection[str]) -> str:
    """Return the end of an error message that suggests a name in `known_names`, or "" if none is similar."""
    from difflib import get_close_matches

    containing_names = [known_name for known_name in known_names if len(name) > 2 and name in known_name]
    matches = get_close_matches(name, known_names, 1, cutoff=0.7) or containing_names
    return f" (did you mean `{matches[0]}`?)" if matches else ""


def _list_caller_parameters() -> list[str]:
    """Return the named parameters of the calling function whose `**settings` received a mistyped keyword."""
    frame = inspect.currentframe()
    while frame and (arguments := inspect.getargs(frame.f_code)).varkw != "settings":
        frame = frame.f_back
    return arguments.args if frame else []


def _format_validation_error(error: Any, field_names: Collection[str]) -> str:
    if error["type"] == "extra_forbidden":
        # Only a Python call can pass an unknown name. Its value is omitted, since it could be an API key.
        name = str(error["loc"][0])
        return (
            f"`{name}`: no such setting{format_suggestion(name, [*field_names, *_list_caller_parameters()])}"
        )
    cause = str(error["ctx"]["error"]) if error["type"] == "value_error" else error["msg"].lower()
    if not error["loc"]:
        return cause
    flag = str(error["loc"][0]).replace("_", "-")
    return f"--{flag} {error['input']}: {cause}"
