"""Where the passes go: short probes for all, then more for what is close or is paying off."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from advjax import attacks
from advjax.core.classifier import Classifier
from advjax.core.defense import rejects
from advjax.core.norms import NORMS
from advjax.detectors import AdaptiveAttack
from advjax.engine import Attack
from advjax.evaluation.verdict.arena import Arena
from advjax.evaluation.verdict.ascent import ANY_CLASS, Ascent
from advjax.evaluation.verdict.examination import MOST_INSTABILITY, Examination, with_fixed_key
from advjax.evaluation.verdict.lattice import LatticeAscent
from advjax.evaluation.verdict.record import Round, union

_SOFTNESSES = (0.3, 1.0, 0.1, 0.0)
_PILOT_IMAGES = 24
_STYLES_KEPT = 3
_REACH = 2  # A pair is worth another run while its gap is under this many of the best recent gains.
_WORTHWHILE = 0.001  # The share of all images that a round must break to have paid.


class Effort(NamedTuple):
    """How much a schedule may spend.

    Attributes:
        probe_steps, classes: the length of the opening's runs, and how many classes they aim at.
        steps, rounds: the length of the later runs, and the most rounds of them.
        patience: the rounds in a row that may fail to pay.
        sample: the fewest images that a challenger gets; it grows with the data.
        queries, noise: for each of those, the budget of a black-box attack, and the random points.
    """

    probe_steps: int = 8
    classes: int = 9
    steps: int = 40
    rounds: int = 12
    patience: int = 3
    sample: int = 8
    queries: int = 1000
    noise: int = 100


THOROUGH = Effort(20, 20, 100, 30, 9, 32, 5000, 10_000)


class Style(NamedTuple):
    model: Classifier
    softness: float


class Schedule:
    """The attack on one threat. Rounds are named, and the checks read what each name won."""

    def __init__(self, arena: Arena, examination: Examination, effort: Effort) -> None:
        self.arena, self.examination, self.effort = arena, examination, effort
        self.norm, self.eps = arena.threat
        self.count = len(arena.record.labels)
        self.sample = math.ceil(effort.sample * max(1, self.count / 400))
        self.guarded = rejects(arena.record.model) and self.norm in AdaptiveAttack.norms
        self.styles = [Style(view, soft) for view in examination.views for soft in _SOFTNESSES]

    def run(self, undefended: Classifier | None) -> None:
        seen = self.examination
        suspect = seen.masked or seen.jumps or seen.instability > MOST_INSTABILITY
        if self.styles and len(self.arena.standing):
            for view in seen.views * self.guarded:
                self.evade("adaptive", self.arena.standing, view, self.eps)
        if self.styles and len(self.arena.standing):
            self.open()
            if seen.edges is not None and self.norm in ("l1", "l2"):
                self.cross_edges(seen.edges)
            self.deepen()
            self.vary()
            suspect |= not self.wins_when_unbounded()
            if self.arena.record.spread.any():
                self.fix_the_key()
        if undefended is not None:
            attack = attacks.Transfer(source=undefended, attack=self._transferable())
            self._play("transfer", attack, self.arena.standing)
        self.widen(lambda rows: self.arena.scatter("noise", rows, self.effort.noise))
        self.query(suspect)

    def open(self) -> None:
        """Ranks the styles on a few images, then aims the best at any class, and at each rival."""
        arena, steps = self.arena, self.effort.probe_steps
        rows = _spaced(arena.standing, _PILOT_IMAGES)

        def share_left(style: Style) -> float:
            found = self.climb("pilot", rows, style=style, steps=steps)
            gaps = -np.sort(found.notes.leads, axis=1)[:, -2]
            left = np.minimum(gaps / np.maximum(arena.clean_gaps[rows], 1e-30), 1)
            return np.where(found.notes.leads.max(axis=1) > 0, 0, left).mean()

        self.styles.sort(key=share_left)
        self.climb("untargeted", arena.standing, steps=steps)
        before = arena.standing
        for aims in self._rivals():
            self.climb("targeted", arena.standing, aims, steps=steps)
        # Whether it was the aim that broke them, or just the further steps.
        rows = _spaced(np.setdiff1d(before, arena.standing), self.sample)
        self.climb("untargeted, longer", rows, counts=False)

    def cross_edges(self, edges: np.ndarray) -> None:
        """Plain steps spend most of a budget on changes that rounding then removes."""
        arena, (model, softness) = self.arena, self.styles[0]
        settings: dict[str, Any] = {
            "steps": self.effort.steps // 2,
            "softness": softness,
            "edges": edges,
        }
        attack = LatticeAscent(norm=self.norm, eps=self.eps, **settings)
        for aims in self._rivals():
            arena.play("levels", attack, model, arena.standing, aim=aims)

    def _rivals(self) -> Iterator[np.ndarray]:
        """Again and again, each standing image's closest class of those not yet given."""
        arena, aimed = self.arena, np.zeros(self.arena.leads.shape, bool)
        for _ in range(min(self.effort.classes, arena.rival_count)):
            rows = arena.standing
            aims = np.where(aimed[rows], -np.inf, arena.leads[rows]).argmax(axis=1)
            aimed[rows, aims] = True
            yield aims.astype(np.int32)

    def deepen(self) -> None:
        """Longer runs, in turning styles, for the pairs of image and class nearest to breaking."""
        arena, effort = self.arena, self.effort
        size, idle, gains = len(arena.standing) / 2, 0, [math.inf]
        for number in range(effort.rounds):
            standing = arena.standing
            gaps = -arena.leads[standing].ravel()
            nearest = np.argsort(gaps, kind="stable")[: max(int(size), effort.sample)]
            nearest = nearest[gaps[nearest] < _REACH * max(gains[-effort.patience :])]
            if idle == effort.patience or not len(nearest):
                return
            rows, aims = np.divmod(nearest, arena.leads.shape[1])
            rows = standing[rows]
            lap, turn = divmod(number, _STYLES_KEPT)
            found = self.climb(
                "deeper",
                rows,
                aims,
                self.styles[turn],
                scatter=min(lap, 1),
                stride=0.5 ** (lap % 2),
            )
            gains = [*gains[number == 0 :], (arena.leads[rows, aims] + gaps[nearest]).max()]
            paid = len(found.won) > _WORTHWHILE * self.count
            size, idle = (size, 0) if paid else (size / 2, idle + 1)

    def vary(self) -> None:
        """The variants that should add nothing, if the runs so far were good enough."""
        steps, exact = self.effort.steps, self.styles[0]._replace(softness=0.0)
        self.climb("one step", self.arena.standing, style=exact, steps=1)
        variants: list[tuple[str, dict[str, Any]]] = [
            ("more steps", {"steps": 2 * steps}),
            ("restart", {"scatter": 1}),
            ("step size", {"steps": steps // 2, "stride": 4}),
            ("step size", {"steps": steps // 2, "stride": 1 / 4}),
            ("half radius", {"steps": steps // 2, "eps": self.eps / 2}),
        ]
        for name, settings in variants:
            rounds = self.widen(functools.partial(self.press, name, **settings))
            if name == "more steps":
                rising = union(found.climbing for found in rounds)
                self.press("longest", np.intersect1d(rising, self.arena.standing), steps=6 * steps)

    def wins_when_unbounded(self) -> bool:
        """Attacks the sturdiest images within a ball that holds plain grey, then with no limit."""
        record, rows = self.arena.record, self.arena.closest()[-self.effort.sample :]
        for name, change in (("large radius", 0.5), ("unbounded", 1.0)):
            eps = float(NORMS[self.norm].size(jnp.full(record.shape[1:], change)))
            if self.guarded:
                rows = self.evade(name, rows, self.styles[0].model, max(eps, self.eps)).held
            else:
                rows = self.climb(name, rows, eps=max(eps, self.eps), stride=1 / 4).held
        return not len(rows)

    def fix_the_key(self) -> None:
        """Shows whether the closest images hold for any reason but the model's randomness."""
        model, softness = self.styles[0]
        style = Style(with_fixed_key(model, self.arena.record.key()), softness)
        self.climb("fixed key", self.arena.closest()[: self.sample], style=style, counts=False)

    def query(self, suspect: bool) -> None:
        """Attacks of other kinds: on the closest images, or on all if gradients are in doubt."""
        arena, queries = self.arena, self.effort.queries * (5 if suspect else 1)
        queries *= arena.record.model.votes
        by_label: Attack = attacks.Pointwise(queries=queries, good_enough=self.eps)
        if self.norm in ("linf", "l2"):
            by_label = attacks.HopSkipJump(norm=self.norm, queries=queries, good_enough=self.eps)
        by_score = by_label
        if self.norm != "l0":
            by_score = attacks.Square(norm=self.norm, eps=self.eps, queries=queries)
        elif self.styles:
            sparse = attacks.SigmaZero(steps=5 * self.effort.steps, good_enough=self.eps)
            self.widen(
                lambda rows: arena.play("other gradient", sparse, self.styles[0].model, rows)
            )

        if suspect:
            self._play("black box", by_score, arena.standing)
        else:
            self.widen(
                lambda rows: self._play("black box", by_score, np.union1d(rows, arena.untested))
            )
        if by_label is not by_score:
            self._play(
                "black box", by_label, arena.standing if self.examination.jumps else arena.untested
            )
            if suspect and not self.examination.jumps:  # Scores that move may still mislead.
                self.widen(lambda rows: self._play("black box", by_label, rows))

    def widen(self, challenge: Callable[[np.ndarray], Round]) -> list[Round]:
        """Challenges the closest images, and twice as many more for as long as any fall."""
        size, tried, rounds = self.sample, np.zeros(self.count, bool), []
        while len(rows := (closest := self.arena.closest())[~tried[closest]][:size]):
            rounds.append(challenge(rows))
            if not len(rounds[-1].won):
                break
            tried[rows], size = True, 2 * size
        return rounds

    def press(self, name: str, rows: np.ndarray, **settings: Any) -> Round:
        """Climbs towards each image's most promising class."""
        return self.climb(name, rows, self.arena.leads[rows].argmax(axis=1), **settings)

    def climb(
        self,
        name: str,
        rows: np.ndarray,
        aims: Any = ANY_CLASS,
        style: Style | None = None,
        counts: bool = True,
        **settings: Any,
    ) -> Round:
        model, softness = style or self.styles[0]
        settings = {"eps": self.eps, "steps": self.effort.steps, "softness": softness} | settings
        aims = np.broadcast_to(aims, len(rows)).astype(np.int32)
        attack = Ascent(norm=self.norm, **settings)
        return self.arena.play(name, attack, model, rows, counts, aim=aims)

    def evade(self, name: str, rows: np.ndarray, model: Classifier, eps: float) -> Round:
        attack = AdaptiveAttack(norm=self.norm, eps=eps, steps=5 * self.effort.steps)
        return self.arena.play(name, attack, model, rows)

    def _play(self, name: str, attack: Attack, rows: np.ndarray) -> Round:
        return self.arena.play(name, attack, self.examination.scores, rows)

    def _transferable(self) -> Attack:
        if self.norm == "l0":
            return attacks.SigmaZero(steps=5 * self.effort.steps)
        return attacks.MIFGSM(norm=self.norm, eps=self.eps, steps=self.effort.steps)


def _spaced(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[:: math.ceil(len(rows) / most) or 1]
