"""Scoring images with trained nets, by the paper's test protocol."""
