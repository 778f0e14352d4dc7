"""Blocks: what a layer does around its cell."""
