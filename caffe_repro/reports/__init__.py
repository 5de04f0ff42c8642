"""Results as terminal text, Markdown and self-contained HTML."""
