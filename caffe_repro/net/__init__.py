"""From a graph to a torch module: shapes, counts, parameters and weight files."""
