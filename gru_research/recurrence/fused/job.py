"""Where one block's tile lies in the arrays, which are all `[copies, steps, rows, gates * width]`."""

from collections.abc import Mapping, Sequence

from gru_research.recurrence.fused.device import ROWS, Device, Index, Ref
from gru_research.recurrence.fused.plan import Plan


class Job:
    """One block's share of one job. Copies take their direction from `reverse`, one or two flags, in turn."""

    def __init__(
        self, device: Device, plan: Plan, reverse: Sequence[bool], number: Index, scratch: Mapping[str, Ref]
    ) -> None:
        self.device, self.plan, self.number, self.scratch = device, plan, number, scratch
        tiles = plan.size.rows // ROWS
        self.copy = device.lax.div(number, tiles)
        self.first_row = device.lax.rem(number, tiles) * ROWS
        self.rows = device.span(self.first_row, ROWS)
        self._reversed = int(reverse[0]) + (reverse[-1] - reverse[0]) * device.lax.rem(self.copy, len(reverse))

    def time(self, i: Index) -> Index:
        """The place of the `i`th step in the sequence."""
        return i + self._reversed * (self.plan.size.steps - 1 - 2 * i)

    def tile(self, array: Ref, time: Index, gate: int = 0) -> Ref:
        """This block's rows and units. An array only one tile wide, such as a mask, serves every block."""
        units = self.plan.tiling.units
        start = 0 if array.shape[-1] == units else gate * self.plan.size.width + self.device.peer * units
        return array.at[self.copy, time, self.rows, self.device.span(start, units)]
