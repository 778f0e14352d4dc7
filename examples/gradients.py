import gru_research as gr


def get_config():
    return gr.preset("adding")


def get_sweep():
    cells = gr.matched(get_config(), gr.grid({"model.cell": ["rnn", "gru", "lstm"]}), parameters=3500)
    return gr.product(cells, gr.grid({"seed": [0, 1, 2]}))
