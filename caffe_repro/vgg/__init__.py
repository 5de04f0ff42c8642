"""The paper's nets, recipe and figures, and the prototxt that expresses them."""
