import numpy as np
import pytest

import advjax
from advjax import attacks, transforms
from tests.problems import KEY, conv_problem
from tests.training.compiling import nothing_compiled

MODEL, (OBJECT, *_), (LABEL, *_) = conv_problem()
VIEWS = np.clip(OBJECT + np.random.default_rng(0).normal(0, 0.02, (24, 6, 8, 3)), 0, 1)
VIEWS, LABELS, TARGETS = VIEWS.astype(np.float32), np.full(24, LABEL), np.full(24, (LABEL + 2) % 4)
MASK = np.zeros((6, 8), bool)
MASK[1:4, 2:7] = True


def fit(**settings):
    patch = attacks.Patch(mask=MASK, steps=150, **settings)
    return patch.fit(MODEL, VIEWS[:8], LABELS[:8], targets=TARGETS[:8], key=KEY)


def test_one_patch_reaches_the_target_on_unseen_views_and_touches_nothing_else():
    result = fit()(MODEL, VIEWS[8:], LABELS[8:], targets=TARGETS[8:])
    assert result.broken.all()
    np.testing.assert_array_equal(result.images[:, ~MASK], VIEWS[8:, ~MASK])
    assert not np.ptp(result.images[:, MASK], axis=0).any()


def test_a_patch_survives_the_transformations_that_it_was_trained_under():
    change = transforms.Viewpoint(rotation=25, shift=0.15)
    viewed = advjax.eot(MODEL, change)

    def survival(patch):
        pasted = np.where(MASK[..., None], patch.patch, np.repeat(VIEWS[8:], 20, axis=0))
        return np.mean(advjax.predict(viewed, pasted, key=KEY) == TARGETS[0])

    assert survival(fit(transforms=(change,))) > survival(fit(transforms=())) + 0.15


def test_the_printability_term_draws_the_patch_to_the_palette():
    palette = np.uint8([[200, 30, 30], [30, 30, 200], [30, 200, 30], [220, 220, 220], [30, 30, 30]])

    def miss(printability):
        colours = np.asarray(fit(palette=palette, printability=printability).patch)[MASK]
        return np.linalg.norm(colours[:, None] - palette / 255, axis=-1).min(axis=1).mean()

    ignored = miss(0)
    with nothing_compiled():
        assert miss(10) < ignored / 4


@pytest.mark.parametrize(
    "setting", [{"mask": MASK.T}, {"mask": 0 * MASK}, {"palette": [[9, 9, 9]]}]
)
def test_a_bad_mask_or_palette_is_named(setting):
    with pytest.raises(advjax.InputError, match=next(iter(setting))):
        attacks.Patch(**setting).fit(MODEL, VIEWS, LABELS, key=KEY)
