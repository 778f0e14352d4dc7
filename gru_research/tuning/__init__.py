"""`gru-research tune`: checks and times the kernels on this GPU, so that `auto` can pick them."""
