"""How much memory and communication does a model with a million words need on 8 devices, and on 256?

    python -m experiments.benchmarks.scale

An estimate: the training step is compiled for simulated CPU devices, from shapes alone, and never run. The figures are
the compiler's account of one device. Writes docs/results/scale.md, in about a minute on 2 cores.
"""

import collections
import math
import re

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from experiments.benchmarks import measure
from gru_research import Config, find_cell
from gru_research.core.mesh import DATA
from gru_research.data.tokenizers import TOKENIZERS
from gru_research.data.vocabulary import Vocabulary
from gru_research.tasks.translation import TranslationTask
from gru_research.training.feed import Buffer
from gru_research.training.programs import Programs
from gru_research.training.task import make_task
from gru_research.training.update import Update, step_hyperparameters

WORDS, LENGTH, SENTENCES_A_DEVICE = 1_000_000, 32, 32
MODEL = {"model.hidden_size": 1024, "model.embedding_size": 512, "model.precision": "float32"}
MESHES = ((8, 1), (2, 4), (1, 8), (256, 1), (32, 8), (8, 32))

_COLLECTIVE = re.compile(r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(")
_CALLEE = re.compile(r"(?:body|calls|to_apply)=%([\w.-]+)")
_GROUP = re.compile(r"replica_groups=\{\{([\d,]+)\}")


def sent_bytes(program: str) -> collections.Counter[tuple[int, ...]]:
    """What one device sends in a step, for each group of devices that it belongs to, if collectives run on a ring."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", program, re.M | re.S))
    sent = collections.Counter[tuple[int, ...]]()

    def visit(name: str, times: int) -> None:
        for line in bodies[name].splitlines():
            if found := _COLLECTIVE.search(line):
                arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", found[1])
                size = sum(int(bits) // 8 * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in arrays)
                if found[2] == "all-reduce" and (members := _GROUP.search(line)):
                    group = tuple(map(int, members[1].split(",")))
                    sent[group] += times * size * 2 * (len(group) - 1) // len(group)
                elif size > 1024:  # The compiler adds a few scalars of its own, for the gradient's norm.
                    raise ValueError(f"This estimate cannot count {line}")
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for callee in _CALLEE.findall(line):
                visit(callee, times * int(trips[1]) if trips else times)

    visit(re.findall(r"^ENTRY %([\w.-]+)", program, re.M)[0], 1)
    return sent


def estimate(data: int, vocab: int, vocabulary: Vocabulary) -> tuple[int, dict[str, object]]:
    """The model's parameters, and a row of the table."""
    config = Config().override(MODEL | {"mesh.data": data, "mesh.vocab": vocab})
    mesh, sentences = config.mesh.build(), SENTENCES_A_DEVICE * data * vocab
    task = make_task(TranslationTask, config, find_cell("gru"), mesh)
    task.vocabularies = vocabulary, vocabulary
    update = Update(task, ["loss", "weight"], Programs())
    rows = NamedSharding(mesh, PartitionSpec(None, DATA))
    ids = jax.ShapeDtypeStruct((1, sentences, LENGTH), np.int32, sharding=rows)
    buffer = Buffer({"source": ids, "target": ids}, np.zeros(1, np.int32))
    program, _ = update.compile(update.shapes, [buffer], step_hyperparameters(config))
    memory, sent = program.memory_analysis(), sent_bytes(program.as_text())
    # Devices along `vocab` are neighbours.
    along_vocab = sum(size for group, size in sent.items() if group[-1] < vocab)
    return task.model_def.size, {
        "devices": mesh.size,
        "`mesh.data`": data,
        "`mesh.vocab`": vocab,
        "batch": f"{sentences:,}",
        "state, GiB": memory.argument_size_in_bytes / 2**30,
        "temporaries, GiB": memory.temp_size_in_bytes / 2**30,
        "sent along `data`, MiB": (sent.total() - along_vocab) / 2**20,
        "sent along `vocab`, MiB": along_vocab / 2**20,
    }


def main() -> None:
    """Compiles, and writes the table."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(map(math.prod, MESHES)))
    vocabulary = Vocabulary(TOKENIZERS["space"](), list(map(str, range(WORDS))), [1] * WORDS)
    sizes, rows = zip(*(estimate(*mesh, vocabulary) for mesh in MESHES), strict=True)
    text = "\n\n".join(
        (
            "# A million words on 8 and 256 devices: an estimate",
            measure.provenance("python -m experiments.benchmarks.scale"),
            "The step was compiled for simulated CPU devices and not run. Figures are for one device and one step.",
            f"The model has {sizes[0]:,} parameters: {WORDS:,} words on each side, "
            f"{', '.join(f'`{key}={value}`' for key, value in MODEL.items())}, the full softmax, Adam and a moving "
            f"average. Sentences have {LENGTH} tokens. An all-reduce of b bytes among n devices counts as "
            "2b(n-1)/n bytes sent, as on a ring.",
            measure.markdown_table(rows),
        )
    )
    measure.RESULTS.mkdir(exist_ok=True)
    (measure.RESULTS / "scale.md").write_text(f"{text}\n")
    print(text)


if __name__ == "__main__":
    main()
