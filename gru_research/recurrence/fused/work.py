"""A work item as one block of the fused kernel sees it."""

from collections.abc import Sequence

from gru_research.recurrence.fused.device import ROWS, HopperDevice
from gru_research.recurrence.fused.plan import LaunchPlan
from gru_research.recurrence.kernels.device import Index, Refs
from gru_research.recurrence.kernels.work import WorkItem


class BlockItem(WorkItem):
    """A `WorkItem` with its plan and its block's shared memory."""

    device: HopperDevice

    def __init__(
        self,
        device: HopperDevice,
        plan: LaunchPlan,
        reverse: Sequence[bool],
        number: Index,
        inputs: Refs,
        outputs: Refs,
        scratch: Refs,
    ) -> None:
        super().__init__(device, plan.size, (ROWS, plan.tiling.units), reverse, number, inputs, outputs)
        self.plan, self.scratch = plan, scratch
