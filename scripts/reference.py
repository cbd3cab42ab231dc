"""Builds the API reference from the docstrings: python scripts/reference.py [FOLDER]."""

import argparse
from pathlib import Path

import pdoc
import pdoc.render

import advjax

# pdoc finds the subpackages in `advjax.__all__` by itself.
MODULES = [
    "advjax",
    "advjax.core.losses",
    "advjax.core.norms",
    "advjax.core.transforms",
    "advjax.report.plots",
]


def build(folder, **settings):
    for name in advjax.__all__:
        getattr(advjax, name)  # pdoc sees only the names that have been imported.
    template = Path(__file__).with_name("reference_template")
    pdoc.render.configure(docformat="google", template_directory=template, **settings)
    pdoc.pdoc(*MODULES, output_directory=folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("dist/reference"))
    folder = parser.parse_args().folder
    build(folder)
    print(folder / "index.html")
