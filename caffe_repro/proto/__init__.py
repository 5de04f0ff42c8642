"""Caffe's file formats: the schema, text and binary I/O, and upgrades of old files."""
