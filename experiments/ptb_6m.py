"""How low does Penn Treebank perplexity go within 6M parameters and 20 epochs?

Command:  GRU_RESEARCH_DATA=DATA gru-research train --config=experiments/ptb_6m.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     about 35 CPU-minutes, at 0.2 CPU-seconds a step
Result:   78.08 on the test set and 82.47 on validation, with 5,945,168 parameters after 8 epochs. One seed.

Zaremba et al. (2014) reach 82.07 with 20M parameters in 39 epochs.
"""

from ptb_small import on_ptb

from gru_research import Config


def get_config() -> Config:
    """One wide layer with tied embeddings. So short a run wants less dropout than Merity et al. (2018) use."""
    return on_ptb().override(
        {
            "data.batch_size": 20,
            "data.length": 35,
            "model.cell": "lstm",
            "model.hidden_size": 650,
            "model.embedding_size": 320,
            "model.tie_embeddings": True,
            "model.dropout.word": 0.03,
            "model.dropout.embedding": 0.25,
            "model.dropout.output": 0.3,
            "model.dropout.weight": 0.2,
            "model.dropout.locked": True,
            "model.activation_penalty": 1.0,
            "model.temporal_penalty": 1.0,
            "optimizer.learning_rate": 3e-3,
            "optimizer.weight_decay": 0.15,
            "optimizer.clip_norm": 0.5,
            "optimizer.warmup_steps": 200,
            "optimizer.schedule": "cosine",
            "optimizer.floor": 0.02,
            "optimizer.options.decay_epochs": 8,
            "train.epochs": 8,
            "train.valid_epochs": 1,
        }
    )
