"""The loop that runs every attack, and what an attack is written against."""

from advjax.engine.attack import Attack, Point
from advjax.engine.goal import LOSSES, Goal
from advjax.engine.oracle import Oracle
from advjax.engine.result import Result

__all__ = ["LOSSES", "Attack", "Goal", "Oracle", "Point", "Result"]
