"""A net as an immutable graph of nodes and values, filtered by phase."""
