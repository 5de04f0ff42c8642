"""Caffe's solver: update rules, schedules, the loop, snapshots and many processes."""
