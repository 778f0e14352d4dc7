"""What to probe in a run, and how."""

import dataclasses
import hashlib
import re
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gru_research.core import fingerprints
from gru_research.core.arguments import Count, Sentence, Size, conform
from gru_research.core.errors import UserError, unknown

SEQUENCES, JACOBIAN_STEPS, EXPONENTS = 16, (1, 10, 50), 16


class NothingToProbe(UserError):
    """A model has no recurrent layer, or a run has no checkpoint yet."""


@dataclasses.dataclass(frozen=True)
class ProbeOptions:
    """The options of `probe` and `probe_sweep`.

    Attributes:
        parameters: "best", "last", "averaged", or "initial".
        clamp: Taps to hold at constants, in the probed layers only.
        stop_gradient: Taps whose gradient to stop there.
        pairs: Sources with their translations, or texts with their labels, instead of the validation set.
        sequences: How many of the longest sequences to use, up to half of them.
        length: A `data.length` other than that of training.
        jacobian_steps: The numbers of steps over which to take singular values.
        exponents: How many Lyapunov exponents to find.
    """

    parameters: Literal["best", "last", "averaged", "initial"] = "best"
    clamp: Mapping[str, float] | None = None
    stop_gradient: str | Sequence[str] = ()
    pairs: Sequence[tuple[Sentence, Sentence]] | None = None
    sequences: Size = SEQUENCES
    length: int | None = None
    jacobian_steps: Sequence[Size] = JACOBIAN_STEPS
    exponents: Count = EXPONENTS

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ProbeOptions":
        """From a user's keyword arguments, checked."""
        types = typing.get_type_hints(cls, include_extras=True)
        if wrong := [name for name in given if name not in types]:
            raise unknown("option", wrong[0], types)
        return cls(**{name: conform(value, types[name], name) for name, value in given.items()})

    @property
    def cuts(self) -> list[str]:
        """`stop_gradient` as a list."""
        return [self.stop_gradient] if isinstance(self.stop_gradient, str) else list(self.stop_gradient)

    @property
    def changes(self) -> list[str]:
        """The surgery, and any input other than the run's own, in words."""
        changes = [f"{tap} clamped to {value:g}" for tap, value in (self.clamp or {}).items()]
        changes += [f"no gradient at {tap}" for tap in self.cuts]
        changes += [f"length {self.length}"] if self.length is not None else []
        return changes + (["given sentences"] if self.pairs is not None else [])

    @property
    def suffix(self) -> str:
        """That of the files which these options give."""
        return file_suffix(self.parameters, self.changes)

    def request_id(self) -> str:
        """Identifies these options, and the code that is to answer them."""
        given = self.parameters, self.changes, self.clamp or {}, self.pairs, self.sequences, self.exponents
        text = repr((given, sorted(self.jacobian_steps), fingerprints.libraries()))
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_suffix(parameters: str, changes: Sequence[str]) -> str:
    """What sets the files of one way to probe apart from those of the plain one, which have none."""
    words = [parameters] * (parameters != "best") + list(changes)
    return "".join("-" + re.sub(r"[^\w.-]+", "_", word) for word in words)[:150]
