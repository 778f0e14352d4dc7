"""Sweeps: their points, the folder of each, the jobs that train them, and adaptive search."""
