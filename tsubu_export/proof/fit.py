"""Finds a part that doesn't fit the rest, with no idea of what a right loss would be.

Disturbing a sound part raises the loss by as much as the prediction moves, on unfamiliar pictures too. A part that is
already scrambled moves the prediction just as well, but the loss doesn't follow.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from tsubu_export.proof.disturbances import Disturbance
from tsubu_export.proof.effect import Effect

type Rounds = tuple[tuple[int, int], ...]
"""For each, the number of rows, and how many of the worst fits go on."""
FOR_SMALL_MODELS: Rounds = ((5, 16), (20, 6), (60, 3), (180, 3))
FOR_DECODERS: Rounds = ((1, 4), (4, 2), (12, 2))
_STANDARD_ERRORS = 2
_ABOVE_SUSPICION = 0.3
"""A part whose fit is so far over its limit, after more than a glance, needs no more rows."""


@dataclass(frozen=True)
class Fit:
    disturbance: Disturbance
    effect: Effect

    @property
    def room(self) -> float:
        return self.effect.ratio - self.disturbance.limit.ratio

    @property
    def is_sound(self) -> bool:
        return not self.effect.is_surely_below(self.disturbance.limit.ratio, _STANDARD_ERRORS)

    def __str__(self) -> str:
        return (
            f"{self.disturbance.action} moves the prediction by {self.effect.move:.0%} of the loss, but changes the "
            f"loss by {self.effect.rise:+.0%}; for a trained part the two are about equal"
        )


def for_large_models(glance: int) -> Rounds:
    return (glance, 4), (5, 2), (15, 2)


def worst_fit(disturbances: Iterable[Disturbance], rounds: Rounds) -> Fit | None:
    """Of the disturbances that matter enough to be judged."""
    suspects, decided = list(disturbances), list[Fit]()
    for count, places in rounds:
        fits = [Fit(each, each.comparison.effect(count)) for each in suspects]
        fits = [fit for fit in fits if fit.effect.move > fit.disturbance.limit.move / 2]
        if count > rounds[0][0]:
            decided += [fit for fit in fits if fit.room >= _ABOVE_SUSPICION]
            fits = [fit for fit in fits if fit.room < _ABOVE_SUSPICION]
        fits = sorted(fits, key=lambda fit: fit.room)[:places]
        suspects = [fit.disturbance for fit in fits]
    judged = [fit for fit in decided + fits if fit.effect.move > fit.disturbance.limit.move]
    return min(judged, key=lambda fit: (fit.is_sound, fit.effect.ratio), default=None)
