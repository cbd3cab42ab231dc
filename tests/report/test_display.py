import base64
import io
import re
import tracemalloc

import jax
import numpy as np
import pytest
from PIL import Image

import advjax
from advjax import InputError, Result, Verdict
from advjax.certify.base import Proof
from advjax.evaluation.transfer import TransferMatrix
from advjax.evaluation.verdict.checks import Check
from advjax.evaluation.verdict.threats import Threat

MARKUP = '<script>alert("x")</script>'
DISTANCES = np.float32([0, 0.25, np.inf, 0.75])


def result_of(images, distances=DISTANCES):
    passes = np.arange(distances.size).reshape(distances.shape) + 1
    return Result(images, np.isfinite(distances), distances, passes, passes, 0 * passes)


def levels(channels=3):
    return np.random.default_rng(0).integers(256, size=(4, 5, 7, channels))


def pictures(page):
    found = re.findall(r'base64,([^"]*)', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found]


def test_a_result_has_a_row_for_each_image():
    assert result_of(levels() / 255).to_frame().to_dict("list") == {
        "success": [True, True, False, True],
        "broken": [False, True, False, True],
        "distance": DISTANCES.tolist(),
        "forward_passes": [1, 2, 3, 4],
        "backward_passes": [1, 2, 3, 4],
        "dead_gradients": [0] * 4,
    }


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_a_result_shows_its_counts_and_its_examples(channels):
    images = levels(channels) // 2 * 2
    page = result_of(np.float32(images / 255))._repr_html_()
    assert "Broken: 2 of 4. Not broken: 1. Already misclassified: 1." in page
    assert "broken is 0.5." in page
    expected = images if channels == 3 else images.mean(axis=-1)
    np.testing.assert_array_equal(pictures(page), expected[[1, 3]])


def test_a_result_shows_its_warnings_even_with_no_example():
    result = result_of(levels() / 255, np.full(4, np.inf))
    page = result._replace(dead_gradients=result.backward_passes)._repr_html_()
    assert "untested, not robust" in page and "<img" not in page


def test_many_photographs_show_in_little_memory():
    images = np.broadcast_to(np.float32(0.5), (100_000, 300, 300, 3))
    result = result_of(images, np.ones(len(images)))
    result._repr_html_()  # For the imports.
    tracemalloc.start()
    page = result._repr_html_()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e7 and len(page) < 2e4 and "100,000 of 100,000" in page
    assert [picture.shape for picture in pictures(page)] == [(224, 224, 3)] * 8


def test_a_vmapped_result_has_an_index_level_for_each_axis():
    model, images, labels = advjax.models.toy_problem()
    radii = np.float32([0.01, 0.3])
    result = jax.vmap(lambda eps: advjax.attacks.FGSM(eps=eps)(model, images, labels))(radii)
    frame = result.to_frame()
    assert frame.index.names == ["axis_0", "image"]
    assert frame.success.groupby("axis_0").mean().tolist() == [0, 1]
    np.testing.assert_allclose(pictures(result._repr_html_()), 255 * result.images[1], atol=0.51)


@pytest.mark.parametrize("found", [result_of(levels() / 255), Proof(DISTANCES > 0, DISTANCES)])
def test_what_has_no_values_falls_back_to_text(found):
    def inside(traced):
        assert traced._repr_html_() is None
        with pytest.raises(InputError, match="outside jit"):
            traced.to_frame()
        return traced

    assert jax.eval_shape(inside, found)._repr_html_() is None


def test_a_verdict_has_a_column_for_each_ball_and_escapes_its_findings():
    robust, correct, images = DISTANCES > 1, DISTANCES > 0, levels()
    wide, narrow, passes = Threat("l2", 1.0), Threat("l2", 0.5), np.arange(4)
    verdict = Verdict(
        *(robust, correct, images / 255, passes, passes),
        survives={wide: robust, narrow: DISTANCES > 0.5},
        certified={narrow: robust},
        certified_radii=0.5 * robust,
        examples={},
        distances={"l2": DISTANCES},
        broken_by={},
        eight_bit_share=None,
        settings={"certificate": None},
        checks=(Check("fail", MARKUP, name="outputs"),),
    )
    means = verdict.to_frame().mean()
    assert means[["survives_l2_1", "survives_l2_0.5", "certified_l2_0.5"]].tolist() == [
        0.25,
        0.5,
        0.25,
    ]
    assert means[["correct", "robust", "certified_radius"]].tolist() == [0.75, 0.25, 0.125]
    page = verdict._repr_html_()
    assert "25.0% of 4 images" in page and "A check failed" in page
    assert "FAIL (outputs): &lt;script&gt;" in page and "<script" not in page
    np.testing.assert_array_equal(pictures(page), images[[1, 3]])


def test_a_proof():
    proof = Proof(np.array([True, False]), np.float32([0.5, 0]))
    assert proof.to_frame().to_dict("list") == {"certified": [True, False], "radius": [0.5, 0]}
    assert "Certified: 1 of 2." in proof._repr_html_()


def test_a_transfer_matrix_keeps_names_as_text():
    fooled, correct = np.array([[[1, 0, 1], [1, 1, 1]]], bool), np.array([[1, 1, 0], [0] * 3], bool)
    matrix = TransferMatrix((MARKUP,), ("<b>", "never right"), fooled, correct)
    assert matrix.to_frame().loc[MARKUP, "<b>"] == 0.5
    page = matrix._repr_html_()
    assert "<td>50.0%</td>" in page and "<td>–</td>" in page
    assert "&lt;b&gt;" in page and "<script" not in page and "<b>" not in page
