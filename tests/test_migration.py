"""Every advjax call in the tables of docs/migration.md is a real one."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import advjax

PAGE = (Path(__file__).parents[1] / "docs" / "migration.md").read_text("utf-8")
NAMES = {"advjax": advjax, "attacks": advjax.attacks, "models": advjax.models, "eps": 8 / 255}


def calls(module):
    return sorted(set(re.findall(rf"`({module}\.[\w.]+\([^`]*\))`", PAGE)))


def test_the_attacks_build():
    assert len(calls("attacks")) > 25
    for call in calls("attacks"):
        assert isinstance(eval(call, dict(NAMES)), advjax.Attack), call


@pytest.mark.parametrize("call", calls("advjax") + calls("models"))
def test_the_functions_take_these_arguments(call):
    node = ast.parse(call, mode="eval").body
    function = eval(ast.unparse(node.func), dict(NAMES))
    inspect.signature(function).bind(*node.args, **{each.arg: None for each in node.keywords})
