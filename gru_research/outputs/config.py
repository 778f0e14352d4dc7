"""The settings under `output`."""

import dataclasses
from typing import Literal

import numpy as np
from jax.typing import DTypeLike

from gru_research.core.errors import UserError
from gru_research.core.mesh import Shards
from gru_research.core.settings import Needs, Settings, setting
from gru_research.outputs.adaptive import Adaptive
from gru_research.outputs.hierarchical import Hierarchical
from gru_research.outputs.layer import OutputLayer
from gru_research.outputs.nce import NoiseContrastive
from gru_research.outputs.softmax import Softmax

WITH_WORD_TABLE = ("full", "partitioned", "nce")
EXACT_OBJECTIVE = ("full", "partitioned")


def _kind(name: str) -> Needs:
    return Needs(f"output.kind={name}", lambda config: config.output.kind == name)


@dataclasses.dataclass
class OutputConfig(Settings):
    """How a model predicts the next word."""

    kind: Literal["full", "partitioned", "hierarchical", "nce", "adaptive"] = setting("full", "The output layer.")
    label_smoothing: float = setting(
        0.0, "Share of the target spread over all words (full and partitioned only).", least=0, below=1, role="number"
    )
    partition_size: int = setting(
        30_000, "Most distinct words in a partition (tau).", least=8, needs=_kind("partitioned")
    )
    correct_partitions: bool = setting(
        True,
        "Train as the exact softmax would: correct each logit for its word's share of the partitions, keep the most "
        "frequent words in all of them, and go on averaging the absent rows.",
        needs=_kind("partitioned"),
    )
    group_by_vocabulary: bool = setting(
        False, "Put sentences with similar words together.", topic="translation", needs=_kind("partitioned")
    )
    noise_samples: int = setting(512, "Noise words drawn for each batch.", least=1, needs=_kind("nce"))
    head_size: int = setting(
        2_000, "Words in the head. Each cluster ends five times further on.", least=4, needs=_kind("adaptive")
    )

    def check(self, tied: bool, shards: int) -> None:
        """Refuses what this layer cannot do."""
        if tied and self.kind not in WITH_WORD_TABLE:
            raise UserError(f"output.kind={self.kind} has no table of words to tie. Set model.tie_embeddings=false.")
        if self.kind not in EXACT_OBJECTIVE and self.label_smoothing:
            raise UserError(f"output.kind={self.kind} cannot smooth labels. Set output.label_smoothing=0.")
        if self.kind not in EXACT_OBJECTIVE and shards > 1:
            raise UserError(f"output.kind={self.kind} cannot be sharded. Set mesh.vocab=1.")

    def build(self, counts: np.ndarray, shards: Shards, dtype: DTypeLike) -> OutputLayer:
        """The layer for a vocabulary with these training counts."""
        common = (counts.astype(np.int64).tobytes(), shards, np.dtype(dtype))
        match self.kind:
            case "full":
                return Softmax(*common)
            case "partitioned":
                return Softmax(*common, self.partition_size)
            case "hierarchical":
                return Hierarchical(*common)
            case "nce":
                return NoiseContrastive(*common, samples=self.noise_samples)
            case "adaptive":
                return Adaptive(*common, self.head_size)
