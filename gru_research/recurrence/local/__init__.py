"""The kernel for every GPU since Ampere. A block owns its rows and a whole head, so it waits for no other."""
