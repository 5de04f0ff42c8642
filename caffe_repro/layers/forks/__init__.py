"""Layers from forks of Caffe. docs/forks.md says where each definition comes from."""

from caffe_repro.layers.forks import bn, channels, depthwise, detection_output, prior_box, resizing, roi_pooling

__all__ = ["bn", "channels", "depthwise", "detection_output", "prior_box", "resizing", "roi_pooling"]
