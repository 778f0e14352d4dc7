"""Compares runs: as data and figures in Python, and as an HTML page, a CSV file, a LaTeX table and PDF figures."""
