"""Bounds on input, far above real use, so that a damaged or hostile file is refused before it fills the memory."""

LAYERS = 10_000
PROTOTXT_BYTES = 16 * 2**20
NESTING = 16  # the schema's deepest message is at 6
IMAGE_PIXELS = 100_000_000
