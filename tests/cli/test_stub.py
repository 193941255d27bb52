"""Tests of the generated type stub."""

import ast
import runpy
from pathlib import Path

from prefsmith.settings import TrainSettings

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "generate_stub.py"))


def test_stub_is_current():
    assert GENERATOR["STUB_PATH"].read_text("utf-8") == GENERATOR["generate_stub"](), "Run `make stubs`."


def test_stub_declares_the_accepted_type_of_each_setting():
    nodes = ast.parse(GENERATOR["STUB_PATH"].read_text("utf-8")).body
    train = next(node for node in nodes if getattr(node, "name", None) == "train")
    types = {parameter.arg: ast.unparse(parameter.annotation) for parameter in train.args.kwonlyargs}
    assert train.args.kwarg is None and types.keys() == TrainSettings.model_fields.keys()
    assert types["tune"] == "Literal['full', 'lora', 'head']"
    assert types["cache"] == "StrPath | None"
    assert types["benchmark"] == "Sequence[StrPath] | StrPath"
