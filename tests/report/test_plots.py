import io
import re

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from PIL import Image

from advjax import InputError, Result, attacks, evaluation
from advjax.data import Dataset
from advjax.evaluation.study import Plan, conduct
from advjax.report import folder, plots, summary
from tests.problems import KEY, linear_problem

# Matplotlib only warns of a letter that it cannot draw, and of a title that leaves no room.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = np.random.default_rng(0).integers(50, 200, (4, 6, 6, 3), np.uint8)
CHANGES = np.random.default_rng(1).choice([-4, 4], CLEAN.shape)
DISTANCES = np.float32([0, 0.25, np.inf, 0.5])
RESULT = Result(np.float32((CLEAN + CHANGES) / 255), DISTANCES < 1, DISTANCES, *np.ones((3, 4)))
LABELS, PREDICTIONS = np.array([0, 1, 0, 2]), np.array([1, 3, 0, 4])
BAD_FORMULA = r"$\frac{$"


def in_a_notebook(figure):
    return Image.open(io.BytesIO(DisplayFormatter().format(figure)[0]["image/png"]))


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().texts]


def test_the_examples_are_the_broken_images():
    figure = plots.examples(CLEAN, RESULT, LABELS, PREDICTIONS, "abcd", norm="l2")
    clean, change, adversarial = np.reshape(
        [axes.images[0].get_array() for axes in figure.axes], (3, 2, 6, 6, 3)
    )
    np.testing.assert_array_equal(clean, CLEAN[[1, 3]])
    np.testing.assert_array_equal(change, 255 * (CHANGES[[1, 3]] > 0))
    np.testing.assert_array_equal(adversarial, (CLEAN + CHANGES)[[1, 3]])
    titles = [axes.get_title() for axes in figure.axes]
    assert titles == ["b", "c", "L2 0.25", "L2 0.5", "d", "class 4"]


def test_any_class_name_is_drawn_or_replaced_by_its_number():
    names = {1: BAD_FORMULA, 2: "great white shark, " * 50, 3: "猫", 4: "кошка\n"}
    figure = plots.examples(CLEAN, RESULT, LABELS, PREDICTIONS, names)
    assert in_a_notebook(figure).format == "PNG"
    titles = [figure.axes[i].get_title() for i in (0, 1, 4, 5)]
    assert titles == [BAD_FORMULA, "great white\nshark, great…", "class 3", "кошка"]


def test_wide_letters_do_not_run_into_the_next_title():
    figure = plots.examples(CLEAN, RESULT, LABELS, PREDICTIONS, ["W" * 100] * 5)
    figure.draw_without_rendering()
    left, right = (axes.title.get_window_extent() for axes in figure.axes[:2])
    assert 0 < left.x0 < left.x1 < right.x0 and figure.axes[0].get_title().endswith("W…")


def test_curves_are_drawn_as_given():
    curve = evaluation.accuracy_against_radius(DISTANCES)
    figure = plots.accuracy_against_radius({BAD_FORMULA: curve, "_mine": curve}, "linf")
    in_a_notebook(figure)
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0, 0.75], [0.25, 0.5], [0.5, 0.25]]
    assert figure.axes[0].get_xlabel() == "L∞ radius" and legend(figure) == [BAD_FORMULA, "_mine"]
    (axes,) = plots.success_against_queries(([1, 10], [0, 0.5])).axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 0], [10, 0.5]] and axes.get_xscale() == "log"


def test_the_roc_curve_and_the_histogram_follow_the_scores():
    negatives, positives = [0.0, 0.5], {"PGD": [0.5, 1.0]}
    fpr, tpr = plots.roc(negatives, positives).axes[0].lines[-1].get_data()
    assert np.trapezoid(tpr, fpr) == 0.875
    figure = plots.histogram(negatives, positives, 0.7)
    clean, attacked = (patch.get_data().values for patch in figure.axes[0].patches)
    assert (clean[0], clean[-1], attacked[0], attacked[-1]) == (0.5, 0, 0, 0.5)
    assert legend(figure) == ["clean", "PGD"] and figure.axes[0].lines[0].get_xdata()[0] == 0.7


def test_the_heat_map_labels_its_cells():
    (axes,) = plots.heat_map([[0.5, np.nan]], ["a"], ["b", "c"]).axes
    assert [text.get_text() for text in axes.texts] == ["50%", "–"]


@pytest.mark.parametrize(
    ("function", "arguments", "cure"),
    [
        (plots.examples, (CLEAN[:3], RESULT, LABELS, PREDICTIONS), "one of each"),
        (plots.examples, (CLEAN, RESULT.images, LABELS, PREDICTIONS), "Give the Result"),
        (plots.examples, (CLEAN, RESULT._replace(distance=0), LABELS, LABELS), "broke no image"),
        (plots.accuracy_against_radius, (RESULT,), "advjax.evaluation"),
        (plots.roc, ([0.0], [1.0]), "by attack"),
        (plots.histogram, ([np.nan], {"PGD": [1.0]}), "NaN"),
        (plots.heat_map, ([[0.5]], "ab", "c"), "one name for each"),
    ],
)
def test_bad_input_is_refused(function, arguments, cure):
    with pytest.raises(InputError, match=cure):
        function(*arguments)


def test_the_report_names_the_classes_as_text(tmp_path):
    model, images, labels = linear_problem(classes=2, count=8)
    data = Dataset(images, labels, class_names={0: "<script>猫</script>"})
    plan = Plan(images=2, detector_images=1, fpr=0.1, curve_points=1, batch_size=None)
    study = conduct(model, data, {"FGSM": attacks.FGSM(eps=0.3)}, None, plan, radii={}, key=KEY)
    folder.write(tmp_path, study, summary.summarise(study), {})
    page = (tmp_path / "report.html").read_text("utf-8")
    names = ["&lt;script&gt;猫&lt;/script&gt; (0)", "class 1"]
    cells = re.findall(r"<td[^>]*>(.*?)</td>", page.split("Seen as")[1])
    rows = zip(study.indices, study.labels, strict=True)
    assert cells == [cell for i, y in rows for cell in (str(i), names[y], names[1 - y])]
    assert "<script" not in page
