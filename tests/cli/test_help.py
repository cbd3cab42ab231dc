import json
import subprocess
import sys

import pytest

import advjax
from advjax.cli.choices import NETWORKS
from advjax.cli.config import GROUPS, partial
from tests.cli.commands import in_process


def test_the_plain_help_imports_no_jax_and_lists_the_choices_as_hydra_does(
    tmp_path, monkeypatch, capsys
):
    code = "from advjax.cli.main import main; main(); import json, sys\n"
    code += "json.dump(list(sys.modules), sys.stderr)"
    plain = subprocess.run([sys.executable, "-I", "-c", code, "--help"], capture_output=True)
    assert {"jax", "numpy", "hydra"}.isdisjoint(json.loads(plain.stderr))
    with pytest.raises(SystemExit):
        in_process(tmp_path, monkeypatch, "--help", "attack=pgd")
    pages = plain.stdout.decode(), capsys.readouterr().out
    (groups, options), (hydras_groups, all_options) = (page.split("\nOptions") for page in pages)
    assert groups == hydras_groups
    assert "attack: apgd, autoattack, bim, boundary, cw, ddn, deepfool, fab," in groups
    assert "images: 200" in options and "hydra" not in options
    assert "restarts: 1" in all_options


def test_every_architecture_is_a_choice():
    found = {name: partial(GROUPS["model"][name]).func for name in NETWORKS}
    assert found == advjax.models.ARCHITECTURES | {"small_cnn": advjax.models.LeNet}


def test_every_public_name_is_found_on_first_use():
    assert set(advjax.__all__) <= set(dir(advjax))
    for name in advjax.__all__:
        assert getattr(advjax, name).__name__.split(".")[-1] == name
    assert not hasattr(advjax, "absent")
