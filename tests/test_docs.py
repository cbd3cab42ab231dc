import re
from pathlib import Path

from tests.problems import parametrize_names

ROOT = Path(__file__).parents[1]
# The example in data.md needs a network and a file of the reader's own.
PAGES = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in (
            "adaptive",
            "attacks",
            "certificates",
            "defenses",
            "detectors",
            "engine",
            "measures",
            "migration",
            "models",
            "notebooks",
            "verdict",
        )
    ),
]


@parametrize_names("page", PAGES, quick=("README.md", "docs/engine.md", "docs/models.md"))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec(example, {"__name__": __name__})
