import inspect

import advjax
from advjax.report import plots
from scripts import reference


def test_the_reference_has_every_public_name(tmp_path):
    reference.build(tmp_path, search=False, show_source=False)  # Those two take most of the time.

    def page(module):
        return (tmp_path / f"{module.__name__.replace('.', '/')}.html").read_text("utf-8")

    modules = [advjax, plots]
    for module in modules:
        text = page(module)
        for name in getattr(module, "__all__", ()):
            if inspect.ismodule(member := getattr(module, name)):
                modules.append(member)
            else:
                assert f'<section id="{name}">' in text, f"{module.__name__}.{name}"
    assert 'id="Attack.__call__"' in page(advjax)
    assert "Towards deep learning models resistant" in page(advjax.attacks)
