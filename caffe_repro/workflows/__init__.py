"""Whole jobs, from files to reports: a training run, the demo and the paper's study."""
