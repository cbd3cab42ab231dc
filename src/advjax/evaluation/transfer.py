"""How well examples made on one model fool another."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from advjax.attacks import Transfer
from advjax.core import display
from advjax.core.classifier import Classifier
from advjax.core.criterion import find_adversarial, find_correct
from advjax.core.errors import InputError
from advjax.core.model_checks import check_problem
from advjax.engine import Attack
from advjax.engine.attack import warn_of_doubts

if TYPE_CHECKING:
    import pandas as pd

_ON_THE_BOUNDARY = (
    "This attack's examples lie on the source's decision boundary, so few transfer, however weak "
    "the victim. Use MIFGSM, or CarliniWagner with a confidence."
)


class TransferMatrix(NamedTuple):
    """`fooled[source, victim, image]`, and whether each victim had each clean image `correct`.

    An image that a victim's guard rejects is neither fooled nor correct.
    """

    sources: tuple[str, ...]
    victims: tuple[str, ...]
    fooled: np.ndarray
    correct: np.ndarray

    @property
    def rates(self) -> np.ndarray:
        """[source, victim]: the share fooled of the images that the victim had right, or NaN."""
        counts = self.correct.sum(axis=-1)
        return (self.fooled & self.correct).sum(axis=-1) / np.where(counts, counts, np.nan)

    def to_frame(self) -> "pd.DataFrame":
        """`rates`, with a row for each source and a column for each victim."""
        import pandas as pd  # Slow to import.

        rates = pd.DataFrame(self.rates, list(self.sources), list(self.victims))
        return rates.rename_axis(index="source", columns="victim")

    def _repr_html_(self) -> str:
        summary = "The share of each victim's correct images that each source fools."
        return display.block(display.paragraphs(summary), display.table(self.to_frame(), "{:.1%}"))


def transfer_matrix(
    attack: Attack,
    sources: Mapping[str, Classifier],
    victims: Mapping[str, Classifier],
    images: Any,
    labels: Any,
    *,
    key: jax.Array | None = None,
    targets: Any = None,
    indices: Any = None,
) -> TransferMatrix:
    """Attacks each source once, as `attacks.Transfer` does, and shows every victim the results.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> models = {"toy": model}
    >>> transfer_matrix(advjax.attacks.FGSM(eps=0.1), models, models, images, labels).rates.tolist()
    [[1.0]]
    """
    if not all(isinstance(models, Mapping) and models for models in (sources, victims)):
        raise InputError('Give the sources and the victims by name, as in {"small": model}.')
    for victim in victims.values():
        images, labels = check_problem(victim, images, labels)
    transfers = [Transfer(source=source, attack=attack) for source in sources.values()]
    if attack.eps is None and not attack.confidence:
        warnings.warn(_ON_THE_BOUNDARY, stacklevel=2)

    rows = []
    for transfer in transfers:
        for victim in victims.values():
            transfer.check(victim, images)
        made = warn_of_doubts(transfer.on_source(images, labels, key, targets, indices), attack)
        rows.append(
            [find_adversarial(v, made.images, labels, targets, key) for v in victims.values()]
        )
    correct = [find_correct(victim, images, labels, key) for victim in victims.values()]
    return TransferMatrix(tuple(sources), tuple(victims), np.array(rows), np.array(correct))
