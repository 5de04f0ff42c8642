"""One module per command, holding a function (or a group) of the same name."""
