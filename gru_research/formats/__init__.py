"""Files as they are published: the rows of each format, and which of their columns hold which sentences."""
