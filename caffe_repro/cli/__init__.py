"""The commands. Each imports the library inside its body, so that start-up stays quick."""
