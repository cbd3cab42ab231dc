"""An attack on one model, replayed on another."""

from typing import Any, Self

from advjax.core.classifier import Classifier
from advjax.core.errors import InputError
from advjax.core.model_checks import check_model, count_classes
from advjax.engine import Attack, Oracle, Point, Result
from advjax.engine.attack import solve


class Transfer(Attack):
    """Runs `attack` on `source`, and shows the victim only the result. Passes are the victim's.

    An attack with a radius runs all its steps. A source made by `advjax.ensemble` transfers better
    than any one model.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> attack = advjax.attacks.Transfer(source=model, attack=advjax.attacks.MIFGSM(eps=0.1))
    >>> attack(model, images, labels).success.tolist()
    [True, True, True, True]
    """

    access = "labels"
    max_steps = 0

    source: Classifier
    attack: Attack

    def init(self, oracle: Oracle) -> Point:
        goal, key = oracle.goal, oracle.key() if oracle.has_key else None
        targets = None if goal.target is None else goal.target[None]
        made = self.on_source(oracle.image[None], goal.label[None], key, targets)
        oracle.doubt(made.blind[0])
        return Point(made.images[0])

    def on_source(
        self, images: Any, labels: Any, key: Any, targets: Any, indices: Any = None
    ) -> Result:
        """The attack on the source. Its images are what any victim would be shown."""
        attack = self.attack.replace(quantize=self.quantize)
        loop, batch = attack.bind(self.source, images, labels, key, targets, indices)
        return solve(loop.replace(hardest=attack.eps is not None), batch)

    def moves(self) -> tuple[()]:
        return ()

    @property
    def norm(self) -> str:  # type: ignore[override]
        return self.attack.norm

    @property
    def eps(self) -> Any:
        return self.attack.eps

    def radius(self, shape: tuple[int, ...]) -> float | None:
        return self.attack.radius(shape)

    @property
    def can_target(self) -> bool:  # type: ignore[override]
        return self.attack.can_target

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed; `eps` goes to `attack`."""
        if "eps" in changes:
            changes["attack"] = changes.get("attack", self.attack).replace(eps=changes.pop("eps"))
        return super().replace(**changes)

    def check(self, model: Classifier, images: Any) -> None:
        self.attack.check(self.source, images)
        ours, theirs = check_model(self.source, images), count_classes(model, images.shape[1:])
        if ours != theirs:
            raise InputError(f"The source has {ours} classes, but the victim has {theirs}.")

    def validate(self) -> None:
        if not isinstance(self.attack, Attack):
            raise InputError(f"attack is {self.attack!r}; give one, such as MIFGSM(eps=0.1).")
        vars(self)["quantize"] = self.quantize or self.attack.quantize
        super().validate()
