"""Looks inside recurrent layers of any cell: gradients by lag, Jacobians, half-lives and gates.

Here the axis N is the size of a cell's states, flattened and side by side: H for a GRU, and 2H for an LSTM.
"""
