"""How low does Penn Treebank perplexity go in 15 minutes on an H100, compiling included?

Command:  GRU_RESEARCH_DATA=DATA gru-research train --config=experiments/ptb_h100.py --workdir=DIR
Hardware: meant for one H100
Time:     150 epochs fit only if a step takes under about 25 ms.
Result:   none. The recipe is untuned, and tested only for its first steps on a CPU.

AWD-LSTM (Merity et al. 2018) reaches 58.8 with 24M parameters in 500 epochs.
"""

from ptb_small import on_ptb

from gru_research import Config

EPOCHS = 150


def get_config() -> Config:
    """The regularisers of AWD-LSTM, with larger batches, and AdamW with a moving average in place of averaged SGD."""
    return on_ptb().override(
        {
            "data.batch_size": 64,
            "data.length": 70,
            "model.cell": "lstm",
            "model.layers": 2,
            "model.hidden_size": 1024,
            "model.embedding_size": 512,
            "model.tie_embeddings": True,
            "model.dropout.word": 0.1,
            "model.dropout.embedding": 0.6,
            "model.dropout.vertical": 0.3,
            "model.dropout.output": 0.55,
            "model.dropout.weight": 0.5,
            "model.dropout.locked": True,
            "model.activation_penalty": 2.0,
            "model.temporal_penalty": 1.0,
            "optimizer.learning_rate": 3e-3,
            "optimizer.weight_decay": 0.15,
            "optimizer.clip_norm": 0.25,
            "optimizer.warmup_steps": 400,
            "optimizer.schedule": "cosine",
            "optimizer.floor": 0.1,
            "optimizer.options.decay_epochs": EPOCHS,
            "train.epochs": EPOCHS,
            "train.valid_epochs": 10,
            "train.checkpoint_every": 5000,
            "train.average_decay": 0.9995,
        }
    )
