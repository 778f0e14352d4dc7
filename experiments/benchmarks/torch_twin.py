"""The `benchmark` preset's model and training step in plain PyTorch, and the timing of any such step."""

import itertools
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import sacrebleu
import torch
from torch import Tensor, nn

from gru_research.core.symbols import BOS, EOS, PAD

Batch = dict[str, np.ndarray]


class Twin(nn.Module):
    """A bidirectional GRU, and a GRU decoder with additive attention and input feeding."""

    def __init__(self, source_words: int, target_words: int, embedding: int, hidden: int) -> None:
        super().__init__()
        self.source, self.target = nn.Embedding(source_words, embedding), nn.Embedding(target_words, embedding)
        self.encoder = nn.GRU(embedding, hidden, batch_first=True, bidirectional=True)
        self.decoder = nn.GRUCell(embedding + hidden, hidden)
        self.bridge, self.readout = nn.Linear(2 * hidden, hidden), nn.Linear(3 * hidden, hidden)
        self.keys, self.query = nn.Linear(2 * hidden, hidden, bias=False), nn.Linear(hidden, hidden, bias=False)
        self.vector, self.output = nn.Linear(hidden, 1, bias=False), nn.Linear(hidden, target_words)

    def start(self, source: Tensor) -> tuple[Tensor, Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]]:
        """The decoder's first state, and its step from a word, a state and an output to the next state and output.

        The encoder runs over padding, since packing is slower and cannot be put in a graph.
        """
        memory, final = self.encoder(self.source(source))
        keys, padding = self.keys(memory), source == PAD

        def step(word: Tensor, h: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
            h = self.decoder(torch.cat([word, output], dim=-1), h)
            scores = self.vector(torch.tanh(keys + self.query(h)[:, None]))[..., 0].masked_fill(padding, -1e4)
            context = torch.bmm(scores.softmax(-1)[:, None].to(memory.dtype), memory)[:, 0]
            return h, torch.tanh(self.readout(torch.cat([h, context], dim=-1)))

        return torch.tanh(self.bridge(torch.cat(list(final), dim=-1))), step

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The mean loss."""
        h, step = self.start(source)
        previous = torch.cat([torch.full_like(target[:, :1], BOS), target[:, :-1]], dim=1)
        outputs = [torch.zeros_like(h)]
        for word in self.target(previous).unbind(1):
            h, output = step(word, h, outputs[-1])
            outputs.append(output)
        logits = self.output(torch.stack(outputs[1:], dim=1))
        return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=PAD)

    @torch.no_grad()
    def translate(self, source: Tensor) -> list[list[int]]:
        """Greedy search."""
        h, step = self.start(source)
        output, words = torch.zeros_like(h), [torch.full_like(source[:, 0], BOS)]
        for _ in range(2 * source.shape[1]):
            h, output = step(self.target(words[-1]), h, output)
            words.append(self.output(output).argmax(-1))
        return [[*itertools.takewhile(EOS.__ne__, row)] for row in torch.stack(words[1:], dim=1).tolist()]


def choose_device() -> str:
    """The GPU if there is one, with TF32 products."""
    on_gpu = torch.cuda.is_available()
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    return "cuda" if on_gpu else "cpu"


def autocast(precision: str) -> torch.autocast:
    """Takes products in that precision."""
    return torch.autocast(choose_device(), getattr(torch, precision), precision != "float32", cache_enabled=False)


def _training(sizes: tuple[int, int, int, int], precision: str, graphed: bool) -> tuple[Twin, Callable[..., None]]:
    """A new `Twin`, and its training step."""
    model = Twin(*sizes).to(choose_device())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True, capturable=graphed)

    def step(source: Tensor, target: Tensor) -> None:
        optimizer.zero_grad()
        with autocast(precision):
            loss = model(source, target)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return model, step


def prepare(
    sizes: tuple[int, int, int, int], batches: Sequence[Batch], precision: str, graphed: bool
) -> Callable[[], dict[str, object]]:
    """The `timed` training of a `Twin`."""
    return timed(_training(sizes, precision, graphed)[1], batches, precision, graphed)


def _tensors(batches: Sequence[Batch]) -> list[list[Tensor]]:
    device = choose_device()
    return [[torch.tensor(ids, dtype=torch.long, device=device) for ids in batch.values()] for batch in batches]


def whole_run(file: str) -> None:
    """Trains on the batches that `runs` has put in `file`, and prints the BLEU of the test set that is with them."""
    run = pickle.loads(Path(file).read_bytes())
    graphed = torch.cuda.is_available()
    model, step = _training(run["sizes"], "bfloat16" if graphed else "float32", graphed)
    tensors = _tensors(run["train"])
    take = _graphs(step, tensors) if graphed else step
    for number, batch in enumerate(tensors):
        take(*batch)
        if not number:
            getattr(torch, choose_device()).synchronize()
            print("step 1/", file=sys.stderr, flush=True)
    found = [ids for (source,) in _tensors(run["test"]) for ids in model.translate(source)]
    hypotheses = [" ".join(run["words"][k] for k in ids) for ids in found]
    print(sacrebleu.corpus_bleu(hypotheses, [run["references"]], tokenize="none", force=True).score)


def timed(
    step: Callable[..., None], batches: Sequence[Batch], precision: str, graphed: bool
) -> Callable[[], dict[str, object]]:
    """Warms up. The result gives real target tokens a second, the time to capture graphs, and a GPU's peak memory."""
    device = choose_device()
    on_gpu = device == "cuda"
    tensors = _tensors(batches)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    run = _graphs(step, tensors) if graphed else step
    capture_seconds = time.perf_counter() - start
    # cuDNN and cuBLAS choose their kernels when they first meet a shape.
    shapes = {(source.shape, target.shape): (source, target) for source, target in tensors}
    for source, target in list(shapes.values()) if on_gpu else tensors[: len(tensors) // 8]:
        run(source, target)
    getattr(torch, device).synchronize()

    def measure() -> dict[str, object]:
        start = time.perf_counter()
        for source, target in tensors:
            run(source, target)
        getattr(torch, device).synchronize()
        seconds, tokens = time.perf_counter() - start, sum(int((batch["target"] != PAD).sum()) for batch in batches)
        return {
            "Target tokens/s": tokens / seconds,
            "Compile, s": capture_seconds if graphed else None,
            "Peak MiB": torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None,
            "Backend": precision,
        }

    return measure


def _graphs(step: Callable[..., None], tensors: Sequence[list[Tensor]]) -> Callable[..., None]:
    """`step` as one CUDA graph for each shape of batch."""
    inputs = {(source.shape, target.shape): (source.clone(), target.clone()) for source, target in tensors}
    graphs = {shape: torch.cuda.CUDAGraph() for shape in inputs}
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for held in [*inputs.values()] * 3:
            step(*held)
    torch.cuda.current_stream().wait_stream(side)
    for shape, held in inputs.items():
        with torch.cuda.graph(graphs[shape]):
            step(*held)

    def replay(*batch: Tensor) -> None:
        shape = (batch[0].shape, batch[1].shape)
        for held, given in zip(inputs[shape], batch, strict=True):
            held.copy_(given)
        graphs[shape].replay()

    return replay


if __name__ == "__main__":
    whole_run(sys.argv[1])
