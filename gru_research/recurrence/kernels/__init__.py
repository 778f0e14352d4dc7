"""What the GPU kernels share: from a cell function to the programs of a step, and from those to a layer."""
