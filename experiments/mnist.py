"""Does a GRU of 70k parameters classify MNIST from 784 steps of one pixel, in order and permuted?

Command:  GRU_RESEARCH_DATA=DATA python experiments/mnist.py --workdir=DIR [--order=permuted --epochs=4]
Hardware: one CPU core (AMD EPYC)
Time:     about 15 CPU-minutes in order, and 18 permuted
Result:   98.68% on the test set in order, and 91.42% permuted (98.85% and 91.95% on validation), with one seed.

The data is that of LeCun, Cortes and Burges. Bai et al. 2018 give 96.2% and 87.3% for a GRU of this size. The model
here has two layers, and its readout sees the mean of the states over time, which is easier than reading the last state
alone. Only the number of epochs was varied: in the default 3, permuted scores 89.90% (90.35% on validation).
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

from gru_research import preset, train
from gru_research.core import runtime
from gru_research.core.text import open_binary

EPOCHS = 3
RECIPE = {
    "data.options.pooling": "mean",
    "data.batch_size": 32,
    "model.layers": 2,
    "model.hidden_size": 87,
    "model.bidirectional": False,
    "model.gates.chrono": 784,
    "model.dropout.output": 0.0,
    "optimizer.name": "muon",
    "optimizer.learning_rate": 6e-3,
    "optimizer.plateau_factor": 1.0,
    "optimizer.warmup_steps": 50,
    "optimizer.schedule": "cosine",
    "optimizer.floor": 0.02,
    "train.valid_every": 500,
    "train.checkpoint_every": 250,
    "train.patience": 0,
}


def write_npz(stem: str, order: np.ndarray, path: Path) -> None:
    """Converts a pair of IDX files, with each image's pixels in this `order`."""
    folder = Path(os.environ["GRU_RESEARCH_DATA"]) / "mnist"
    with open_binary(folder / f"{stem}-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 784, 1)
    with open_binary(folder / f"{stem}-labels-idx1-ubyte.gz") as file:
        labels = np.frombuffer(file.read(), np.uint8, offset=8)
    np.savez(path, inputs=images[:, order], targets=labels)


def main() -> None:
    """Trains, or resumes, and prints the scores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", required=True, type=Path, help="The folder for the data and the runs.")
    parser.add_argument("--order", choices=["sequential", "permuted"], default="sequential")
    parser.add_argument("--epochs", type=float, default=EPOCHS)
    flags = parser.parse_args()
    runtime.prepare_process()

    order = np.arange(784) if flags.order == "sequential" else np.random.RandomState(0).permutation(784)
    files = {split: flags.workdir / f"{flags.order}.{split}.npz" for split in ("train", "test")}
    flags.workdir.mkdir(parents=True, exist_ok=True)
    write_npz("train", order, files["train"])
    write_npz("t10k", order, files["test"])

    settings = RECIPE | {f"data.{split}_file": path for split, path in files.items()}
    settings |= {"train.epochs": flags.epochs, "optimizer.options.decay_epochs": flags.epochs}
    results = train(preset("classify").override(settings), flags.workdir / flags.order)
    print(f"{flags.order}: {results['parameters']:,} parameters, {time.process_time() / 60:.1f} CPU-minutes")
    print(f"accuracy: {results['valid_accuracy']:.2%} on validation, {results['test_accuracy']:.2%} on the test set")


if __name__ == "__main__":
    main()
