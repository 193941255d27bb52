"""Generates `src/prefsmith/__init__.pyi`, in which each `**settings` is expanded to typed keyword arguments.

An export names its settings class in its docstring: "**settings: Fields of `prefsmith.settings.NAME`".
"""

import ast
import inspect
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator

import prefsmith
import prefsmith.settings
from prefsmith.core.settings.base import Settings

STUB_PATH = Path(prefsmith.__file__).with_suffix(".pyi")

_HEADER = "# Generated from the exports and their settings by `make stubs`. Do not edit."
_COMMON_IMPORTS = (
    "from collections.abc import Callable, Mapping, Sequence",
    "from typing import Any, Literal",
    "from prefsmith.core.files import StrPath",
)
_SETTINGS_LINE = re.compile(r"\*\*settings: .*?`prefsmith\.settings\.(\w+)`")


def generate_stub() -> str:
    """Return the formatted source of the stub."""
    imports = set(_COMMON_IMPORTS)
    definitions = []
    for name in prefsmith.__all__:
        export = getattr(prefsmith, name)
        module = sys.modules[export.__module__]
        module_tree = ast.parse(inspect.getsource(module))
        node = _find_definition(module_tree, name)
        function = _find_definition(node, "__init__") if isinstance(node, ast.ClassDef) else node
        if not (function and function.args.kwarg and function.args.kwarg.arg == "settings"):
            imports.add(f"from {module.__name__} import {name}")
            continue
        imports.update(_iter_annotation_imports(function, module, module_tree))
        _expand_settings(function.args, _get_settings_class(export))
        docstring = node.body[0]
        function.decorator_list = []
        if function is node:
            function.body = [docstring]
        else:
            # The subclass replaces only the constructor's signature.
            imports.add(f"from {module.__name__} import {name} as _{name}")
            function.body = [ast.Expr(ast.Constant(...))]
            node = ast.ClassDef(name, [ast.Name(f"_{name}")], body=[docstring, function])
        definitions.append(ast.unparse(node))
    declarations = [f"__all__ = {prefsmith.__all__}", "__version__: str"]
    source = "\n".join([_HEADER, f'"""{prefsmith.__doc__}"""', *sorted(imports), *declarations, *definitions])
    for ruff_arguments in (["check", "--fix-only", "--select", "I,F401"], ["format"]):
        command = [sys.executable, "-m", "ruff", *ruff_arguments, "-q", f"--stdin-filename={STUB_PATH}"]
        source = subprocess.check_output(command, input=source, encoding="utf-8", cwd=STUB_PATH.parent)
    return source


def _find_definition(parent: Any, name: str) -> Any:
    return next((node for node in reversed(parent.body) if getattr(node, "name", None) == name), None)


def _get_settings_class(export: Any) -> type[Settings]:
    if not (match := _SETTINGS_LINE.search(export.__doc__ or "")):
        raise ValueError(f"The docstring of {export.__name__} must match {_SETTINGS_LINE.pattern}")
    return getattr(prefsmith.settings, match[1])


def _iter_annotation_imports(
    function: ast.FunctionDef, module: ModuleType, module_tree: ast.Module
) -> Iterator[str]:
    """Yield an import for each name in the annotations of `function`, except the exports."""
    modules_by_name = dict.fromkeys(vars(module), module.__name__) | {
        alias.name: node.module
        for node in ast.walk(module_tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    parameters = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    for annotation in filter(None, [function.returns, *(parameter.annotation for parameter in parameters)]):
        for node in ast.walk(annotation):
            if isinstance(node, ast.Name) and node.id in modules_by_name and node.id not in prefsmith.__all__:
                yield f"from {modules_by_name[node.id]} import {node.id}"


def _expand_settings(arguments: ast.arguments, settings_class: type[Settings]) -> None:
    """Replace `**settings` in `arguments` with a keyword-only parameter for each field."""
    arguments.kwarg = None
    default_lists: list[list[Any]] = [arguments.defaults, arguments.kw_defaults]
    for defaults in default_lists:
        defaults[:] = [ast.Constant(...) if isinstance(node, ast.Name) else node for node in defaults]
    declared_names = {parameter.arg for parameter in (*arguments.args, *arguments.kwonlyargs)}
    for name, field in settings_class.model_fields.items():
        if name not in declared_names:
            annotation = ast.parse(_format_input_type(field.rebuild_annotation()), mode="eval").body
            is_literal = isinstance(field.default, bool | int | float | str | None)
            arguments.kwonlyargs.append(ast.arg(name, annotation))
            arguments.kw_defaults.append(ast.Constant(field.default if is_literal else ...))


def _format_input_type(annotation: Any) -> str:
    """Return the type of the values that a field with `annotation` accepts."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        validators = [item.func for item in arguments[1:] if isinstance(item, BeforeValidator)]
        if not validators:
            return _format_input_type(arguments[0])
        parameter, *_ = inspect.signature(validators[-1]).parameters.values()
        return _format_input_type(Any if parameter.annotation is parameter.empty else parameter.annotation)
    if origin in (Union, UnionType):
        members = list(dict.fromkeys(map(_format_input_type, arguments)))
        return " | ".join(member for member in members if member != "str" or "StrPath" not in members)
    if origin is Literal:
        return f"Literal{list(arguments)}"
    if annotation is Path or getattr(origin, "__name__", None) == "PathLike":
        return "StrPath"
    if origin:
        return f"{origin.__name__}[{', '.join(map(_format_input_type, arguments))}]"
    return {NoneType: "None", ...: "..."}.get(annotation) or annotation.__name__


if __name__ == "__main__":
    STUB_PATH.write_text(generate_stub(), "utf-8")
