"""Loads the function that --verifier names."""

import asyncio
import importlib
import inspect
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from importlib.util import module_from_spec, spec_from_file_location
from numbers import Real
from pathlib import Path
from typing import Any

from prefsmith.core.files import hash_file
from prefsmith.data.cells import truncate_repr
from prefsmith.verifiers.choice import check_choice
from prefsmith.verifiers.exact import check_exact_match
from prefsmith.verifiers.math_equivalence import check_math_equivalence, import_math_verify
from prefsmith.verifiers.outcomes import DECLINED, ERROR, Abstention, CheckInfo, Outcome, VerifierInput

Check = Callable[[VerifierInput], Outcome]

_BUILT_IN_CHECKS = {"exact": check_exact_match, "choice": check_choice, "math": check_math_equivalence}
# Parameter names that identify an argument. `expected_output` is a reference, so that pattern is first.
_PARAMETER_PATTERNS = {
    "reference": r"ref|reference|(ground)?truth|gt|gold|expected|target|label|correct|true",
    "response": r"response|completion|output|reply|pred|predict(ion|ed)|generat(ion|ed)|candidate"
    r"|solution_str",
    "prompt": r"^(question|query|problem|messages)$",
}


def load_check(source: str | bytes) -> tuple[Check, CheckInfo]:
    """Return the check for a --verifier value or a pickled callable."""
    if source == "math":
        import_math_verify()  # Loading does not count against the timeout.
    if isinstance(source, str) and source in _BUILT_IN_CHECKS:
        return _BUILT_IN_CHECKS[source], CheckInfo(needs_reference=True)
    function = pickle.loads(source) if isinstance(source, bytes) else _import_function(source)
    signature = inspect.signature(function)
    fields = _map_parameters(signature)
    needs_reference = any(
        field == "reference" and signature.parameters[name].default is inspect.Parameter.empty
        for name, field in fields.items()
    )
    return partial(_call_function, function, signature, fields), CheckInfo(
        needs_reference, _hash_source(function), "reference" in fields.values()
    )


def _map_parameters(signature: inspect.Signature) -> dict[str, str]:
    """Map parameters to fields of `VerifierInput`: by name, and the remaining ones by position."""
    parameters = signature.parameters
    fields = {name: name for name in ("response", "reference", "prompt", "row") if name in parameters}
    positional_names = [
        name
        for name, parameter in parameters.items()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and name not in ("prompt", "row")
    ][:2]
    required_names = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    unnamed_parameters = []
    for name in dict.fromkeys(positional_names + required_names):
        if name in fields:
            continue
        matching_fields = [
            field
            for field, pattern in _PARAMETER_PATTERNS.items()
            if re.search(rf"(?<![a-z])({pattern})(?![a-z])", name.lower())
        ]
        if matching_fields == ["prompt"]:
            raise TypeError(f"its parameter `{name}` must be named `prompt` to get the prompt's messages")
        if matching_fields and matching_fields[0] not in fields.values():
            fields[name] = matching_fields[0]
        elif name in positional_names:
            unnamed_parameters.append(name)
    remaining_fields = [field for field in ("response", "reference") if field not in fields.values()]
    fields |= zip(unnamed_parameters, remaining_fields, strict=False)
    if "response" not in fields.values():
        raise TypeError(f"its parameters {signature} have none for the response")
    if unmapped_names := [name for name in required_names if name not in fields]:
        raise TypeError(f"its parameter `{unmapped_names[0]}` is not response, reference, prompt or row")
    return fields


def _hash_source(function: Any) -> str:
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    with suppress(TypeError, OSError):  # It has no source file.
        return hash_file(Path(inspect.getfile(function if inspect.isroutine(function) else type(function))))
    return ""


def _import_function(name: str) -> Any:
    location, _, function_name = name.rpartition(":")
    if location == "__main__" or "<" in function_name:
        raise ImportError("it was given as a Python callable. Pass it again as `verifier=`")
    if location.endswith(".py"):
        path = Path(location)
        sys.path.insert(0, str(path.parent))
        # The file's own name could be that of a loaded module, such as `math`.
        spec = spec_from_file_location("prefsmith_user_verifier", path)
        assert spec
        assert spec.loader
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        sys.path.append(str(Path.cwd()))
        module = importlib.import_module(location)
    return reduce(getattr, function_name.split("."), module)


def _call_function(
    function: Callable[..., Any], signature: inspect.Signature, fields: dict[str, str], item: VerifierInput
) -> Outcome:
    arguments = signature.bind_partial()
    arguments.arguments.update({name: getattr(item, field) for name, field in fields.items()})
    result = function(*arguments.args, **arguments.kwargs)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    if result is None:
        return Abstention(DECLINED)
    if getattr(result, "shape", None) == ():  # A NumPy or torch scalar.
        result = result.item()
    if isinstance(result, Real) and result in (0, 1):
        return bool(result)
    return Abstention(ERROR, f"it returned {truncate_repr(result)} instead of True, False or None")
