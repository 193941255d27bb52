"""Command registration: `--config`, `--json`, `--push-to-hub`, and errors without tracebacks."""

import inspect
import logging
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, get_args

import typer
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json
from typer.core import TyperCommand

import prefsmith
from prefsmith.cli.flags import GENERAL_GROUP, GroupedHelpCommand, build_flag, build_setting_flags
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.base import LOCATION_VALIDATOR, Settings, iter_type_parts, to_field_name

Command = Callable[..., Any]
Arguments = dict[str, Any]

# A command's other string parameters can be local paths.
_TEXT_PARAMETERS = ("by", "repository", "reset", "push_to_hub")
# With one of these, a command writes no output.
_DRY_RUN_FLAGS = ("dry_run", "preview")


def register_command(
    app: typer.Typer,
    format_result: Callable[[Any], str],
    settings_class: type[Settings] = Settings,
    *,
    common_flags: Sequence[str] = (),
    pushes: Literal["model", "dataset"] | None = None,
    complete_arguments: Callable[[Arguments], Arguments] = dict,
    has_failed: Callable[[Arguments, Any], bool] = lambda *_: False,
) -> Callable[[Command], Command]:
    """Return a decorator that registers a function as a command of `app`, with `--config` and `--json`.

    A command with settings and an `output` parameter saves a config file next to its output.

    Args:
        app: The Typer application.
        format_result: Formats the function's result for the terminal, unless `--json` is given.
        settings_class: Each of its fields becomes a flag, in addition to the function's named parameters.
        common_flags: The fields that `--help` lists first, with the named parameters.
        pushes: Adds `--push-to-hub`, which uploads `output` to a repository of this type.
        complete_arguments: Returns the arguments that repeat a finished run, from those that were passed.
        has_failed: Whether to exit with status 1 after printing the result.
    """

    def register_function(function: Command) -> Command:
        command = _CommandRunner(
            app, function, format_result, settings_class, common_flags, pushes, complete_arguments, has_failed
        )

        class LazyCommand(TyperCommand):
            """Builds the flags only if this command runs. Building those of all commands takes 30 ms."""

            runner = command

            def make_context(self, *arguments: Any, **options: Any) -> Any:
                return command.build_parser().make_context(*arguments, **options)

        app.command(function.__name__, cls=LazyCommand, help=function.__doc__)(lambda: None)
        return function

    return register_function


@dataclass(frozen=True)
class _CommandRunner:
    """The function of one command, and the arguments of `register_command`."""

    app: typer.Typer
    function: Command
    format_result: Callable[[Any], str]
    settings_class: type[Settings]
    common_flags: Sequence[str]
    pushes: Literal["model", "dataset"] | None
    complete_arguments: Callable[[Arguments], Arguments]
    has_failed: Callable[[Arguments, Any], bool]

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        """The parameters that are not settings, except `--config`."""
        parameters = inspect.signature(self.function).parameters.values()
        named_parameters = [parameter for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
        return named_parameters + _build_general_flags(self.pushes)

    @cached_property
    def _types(self) -> Arguments:
        """The annotation of each key that a config file can have."""
        types = {}
        for parameter in self._parameters:
            annotation = get_args(parameter.annotation)[0]
            is_location = str in iter_type_parts(annotation) and parameter.name not in _TEXT_PARAMETERS
            types[parameter.name] = Annotated[annotation, LOCATION_VALIDATOR] if is_location else annotation
        fields = self.settings_class.model_fields
        return types | {name: field.rebuild_annotation() for name, field in fields.items()}

    def build_parser(self) -> Any:
        config_option = typer.Option(
            help="A TOML file of arguments, by flag name. Flags override it. Paths are relative to the file.",
            is_eager=True,
            callback=self._load_config,
            rich_help_panel=GENERAL_GROUP,
        )
        parameters = [
            *self._parameters,
            *build_setting_flags(self.settings_class, self.common_flags),
            build_flag("config", Path | None, None, config_option),
            inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
        ]

        def run_command(**flags: Any) -> None:
            self._run_command(**flags)

        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {}
        parser = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
        parser.command(self.function.__name__, cls=GroupedHelpCommand, help=self.function.__doc__)(
            run_command
        )
        return typer.main.get_command(parser)

    def _load_config(self, context: typer.Context, path: Path | None) -> None:
        """Make the file's values the parameters' defaults, and keep its settings for `_run_command`."""
        if path:
            from prefsmith.cli.config_files import read_config

            commands: list[Any] = self.app.registered_commands
            keys_by_command = {command.name: command.cls.runner._types for command in commands}
            with _report_user_errors():
                values = read_config(path.expanduser(), self.function.__name__, self._types, keys_by_command)
                setting_names = [name for name in values if name in self.settings_class.model_fields]
                context.obj = {name: values.pop(name) for name in setting_names}
                context.default_map = _validate_parameters(values, self._types, path)

    def _run_command(self, context: typer.Context, json: bool, config: object, **flags: Any) -> None:
        _configure_logging()
        name = self.function.__name__
        repository, is_public = (
            (flags.pop("push_to_hub"), flags.pop("public")) if self.pushes else (None, False)
        )
        reset_names = list(map(to_field_name, flags.get("reset") or ()))
        arguments = {key: value for key, value in (context.obj or {}).items() if key not in reset_names}
        # Flags that were not passed are omitted, so that a resumed workspace keeps its stored values.
        arguments |= {key: value for key, value in flags.items() if value is not None}
        # Under torchrun, only rank 0 reports the result of a distributed command.
        is_main_process = os.environ.get("RANK", "0") == "0" or name not in ("train", "curate")
        is_dry_run = any(arguments.get(key) for key in _DRY_RUN_FLAGS)
        saves_output = (
            is_main_process and not is_dry_run and "output" in flags and self.settings_class is not Settings
        )
        with _report_user_errors():
            with redirect_stdout(sys.stderr):
                if saves_output and repository:
                    _check_repository(repository, self.pushes, is_public)
                result = self.function(**arguments)
                # An earlier output that was not replaced keeps its config file.
                saves_output = saves_output and not getattr(result, "kept_output", None)
                if saves_output and (arguments := self.complete_arguments(arguments)).get("output"):
                    from prefsmith.cli.config_files import save_config

                    save_config(name, arguments, self._types)
                    if repository:
                        _push_output(result, arguments["output"], repository, is_public)
            if is_main_process:
                typer.echo(to_json(result) if json else self.format_result(result))
        if self.has_failed(arguments, result):
            raise typer.Exit(1)
        # `serve` and `annotate` return a server, which keeps running after its URL is printed.
        if hasattr(result, "wait"):
            result.wait()


def _build_general_flags(pushes: str | None) -> list[inspect.Parameter]:
    create_option = partial(typer.Option, rich_help_panel=GENERAL_GROUP)
    json_option = create_option("--json", help="Print the result as one JSON object.")
    flags = [build_flag("json", bool, False, json_option)]
    if pushes:
        push_option = create_option(
            metavar="OWNER/NAME",
            help=f"Upload the {pushes} to this private repository on the Hugging Face Hub.",
        )
        public_option = create_option(
            show_default=False, help="Let --push-to-hub create or update a public repository."
        )
        flags.append(build_flag("push_to_hub", str | None, None, push_option))
        flags.append(build_flag("public", bool, False, public_option))
    return flags


def _validate_parameters(values: Arguments, types: Arguments, config_path: Path) -> Arguments:
    """Return a config file's `values` for named parameters. A list parameter also takes a single item."""
    validated_values = {}
    for name, value in values.items():
        needs_list = list in iter_type_parts(types[name]) and not isinstance(value, list)
        try:
            validated_values[name] = TypeAdapter(types[name]).validate_python(
                [value] if needs_list else value
            )
        except ValidationError as error:
            raise PrefsmithError(
                f"--config {config_path}: {name}: {error.errors()[0]['msg'].lower()}."
            ) from None
    return validated_values


def _check_repository(repository: str, repository_type: Any, is_public: bool) -> None:
    """Create the repository before the work starts, since only that proves that the token is allowed to."""
    from prefsmith.curation.publishing.repository import HubRepository

    HubRepository(repository, repository_type, is_public)


def _push_output(result: Any, output: Path, repository: str, is_public: bool) -> None:
    log = logging.getLogger("prefsmith")
    if not getattr(result, "finished", True):
        log.warning("Nothing was uploaded, since the job is unfinished. Give --push-to-hub again to resume.")
        return
    test_output = getattr(result, "test_output", None)
    log.info("Uploaded to %s", prefsmith.push(output, repository, test=test_output, public=is_public).url)


@contextmanager
def _report_user_errors() -> Iterator[None]:
    """Print an error that the user can fix without a traceback, and exit with code 2."""
    try:
        yield
    except PrefsmithError as error:
        _exit_with_error(str(error))
    except (OSError, sqlite3.OperationalError) as error:
        _exit_with_error(f"{error}. Check the path, its permissions and the free space.")
    except RuntimeError as error:
        # Compare the class name, since torch is not imported here.
        if type(error).__name__ != "OutOfMemoryError":
            raise
        _exit_with_error("the GPU is out of memory. Lower --pack-tokens, or try --tune lora.")


def _exit_with_error(message: str) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(2) from None


def _configure_logging() -> None:
    logger = logging.getLogger("prefsmith")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
