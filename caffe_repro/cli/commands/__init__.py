"""One module per command, holding a function (or a group) of the same name.

A module whose arguments need their own parsing also holds a class named Command.
"""
