"""Images and databases: reading, writing, augmenting and feeding them."""
