"""What an attack found."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from advjax.core import display

if TYPE_CHECKING:
    import pandas as pd


class Result(NamedTuple):
    """One entry per image.

    Attributes:
        images: the adversarial image, or the clean one where the attack failed.
        success: whether `images` meets the goal.
        distance: from the clean image, in the attack's norm. It is 0 where the clean image
            already met the goal, and infinite for a failure.
        forward_passes, backward_passes: the model's work on this image. A gradient is one of each.
        dead_gradients: the backward passes that gave all zeros, or any NaN or infinity. For an
            attack on scores, the queries that left them exactly as they were.
        nan_gradients: those of the backward passes that gave any NaN.
        rejected: whether a guard rejects the clean image. That is no success, but it is an error.
    """

    images: Any
    success: Any
    distance: Any
    forward_passes: Any
    backward_passes: Any
    dead_gradients: Any
    nan_gradients: Any = 0
    rejected: Any = np.False_

    @property
    def robust(self) -> Any:
        """Whether the clean image is accepted and the attack failed.

        For an untargeted attack, its mean is the robust accuracy.
        """
        return ~self.success & ~self.rejected

    @property
    def broken(self) -> Any:
        """The successes that needed a perturbation."""
        return self.success & (self.distance > 0)

    @property
    def blind(self) -> Any:
        """Whether most of an image's passes gave the attack nothing to follow."""
        passes = self.backward_passes + (self.backward_passes == 0) * self.forward_passes
        return 2 * self.dead_gradients > passes

    def warnings(self) -> list[str]:
        """Reasons not to trust the failures."""
        if count := int((self.blind & ~self.success).sum()):
            return [
                f"On {count} unbroken images the model's gradient was mostly zero or NaN, or its "
                "scores never moved, so they are untested, not robust. Look for rounding or a "
                "saturated softmax."
            ]
        return []

    def to_frame(self) -> "pd.DataFrame":
        """A row for each image, with everything but the pixels."""
        return display.frame(self._columns())

    def _columns(self) -> dict[str, Any]:
        names: tuple[str, ...] = (
            "success",
            "broken",
            "distance",
            "forward_passes",
            "backward_passes",
        )
        names += ("dead_gradients",)
        if display.has_values(self.rejected) and np.any(self.rejected):
            names += ("rejected",)
        return {name: getattr(self, name) for name in names}

    def _repr_html_(self) -> str | None:
        if not display.has_values(self.images, self.success, self.distance):
            return None
        success, broken = np.asarray(self.success), np.asarray(self.broken)
        summary = (
            f"Broken: {broken.sum():,} of {success.size:,}. Not broken: {self.robust.sum():,}. "
            f"Already misclassified: {(success & ~broken).sum():,}."
        )
        if rejected_count := int((self.rejected & ~success).sum()):
            summary += f" Rejected by the guard: {rejected_count:,}."
        if broken.any():
            median = np.median(np.asarray(self.distance)[broken])
            summary += f" The median distance of the broken is {median:.4g}."
        return display.block(
            display.paragraphs(summary),
            display.alerts(self.warnings()),
            display.table(display.frame(self._columns(), display.FIRST_ROWS)),
            display.strip(self.images, broken),
        )
