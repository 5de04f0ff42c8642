"""Layers from forks of Caffe."""
