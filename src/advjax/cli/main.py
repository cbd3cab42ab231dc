"""The entry point. A plain `--help` is answered here, since importing JAX takes seconds."""

import gc
import re
import string
import sys

from omegaconf import OmegaConf

from advjax.cli.choices import CHOICES, conf


def main() -> None:
    gc.set_threshold(200_000, 20, 100)  # Importing and tracing make many objects, and few cycles.
    if sys.argv[1:] in (["--help"], ["-h"]):
        return print(_help())
    from advjax.cli.launch import launch

    launch()


def _help() -> str:
    """Hydra's page, but with config.yaml as it is written, so without the choices' options."""
    groups = {group: list(names) for group, names in CHOICES.items()}
    for path in conf().glob("*/*.yaml"):
        groups.setdefault(path.parent.name, []).append(path.stem)
    lines = [f"{group}: {', '.join(sorted(groups[group]))}\n" for group in sorted(groups)]
    options, _ = (conf() / "config.yaml").read_text("utf-8").split("\nhydra:")
    options = re.sub(r"  - (override .*|_self_)\n", "", options)
    template = OmegaConf.load(conf() / "hydra" / "help" / "advjax.yaml").template
    return string.Template(template).substitute(APP_CONFIG_GROUPS="".join(lines), CONFIG=options)
