"""AutoAttack."""

import dataclasses
from typing import Any

from advjax.attacks.gradient.apgd import APGD
from advjax.attacks.gradient.fab import FAB
from advjax.attacks.scores.square import Square
from advjax.core.errors import check_choice, check_count, check_real
from advjax.core.frozen import static
from advjax.engine import Attack
from advjax.engine.cascade import Cascade


class AutoAttack(Cascade):
    """The published ensemble, for a figure that others can compare. `advjax.evaluate` is cheaper.

    "standard" is APGD with cross-entropy, APGD-T and FAB-T towards nine classes each, and Square.
    In L1 the first has five runs, and APGD-T five classes. "rand", for random models, is APGD with
    cross-entropy and then with DLR, on the mean gradient of the model's 20 draws, and in L1 at
    the radius `eps` alone. Every member has `published=True`.

    Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse
    parameter-free attacks", ICML 2020. Here an image leaves a run at its first success, and a
    success on a random model must hold on fresh draws.

    Attributes:
        version: "standard" or "rand".
        steps, square_steps: the length of each gradient run, and of Square.

    >>> import advjax, jax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> attack = advjax.attacks.AutoAttack(eps=0.06)
    >>> attack(model, images, labels, key=jax.random.key(0)).success.tolist()
    [True, True, True, True]
    """

    norms = ("linf", "l2", "l1")
    can_target = False

    norm: str = static(default="linf")
    eps: float = dataclasses.field()
    version: str = static(default="standard")
    steps: int = static(default=100)
    square_steps: int = static(default=5000)

    def members(self) -> list[Attack]:
        ball: dict[str, Any] = {"norm": self.norm, "eps": self.eps, "published": True}
        shared: dict[str, Any] = ball | {"steps": self.steps}
        if self.version == "rand":
            return [APGD(**shared, loss=loss, multi_eps=False) for loss in ("ce", "dlr")]
        restarts, classes = (5, 5) if self.norm == "l1" else (1, 9)
        return [
            APGD(**shared, restarts=restarts),
            APGD(**shared, loss="dlr", target_classes=classes),
            FAB(
                norm=self.norm,
                steps=self.steps,
                target_classes=9,
                good_enough=self.eps,
                published=True,
            ),
            Square(**ball, steps=self.square_steps, rescale=False),
        ]

    def validate(self) -> None:
        super().validate()
        check_real("eps", self.eps)
        check_choice("version", self.version, ("standard", "rand"))
        check_count("square_steps", self.square_steps)
