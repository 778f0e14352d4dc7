"""The kernel for Hopper, whose blocks share the units of a layer and meet at grid barriers."""
