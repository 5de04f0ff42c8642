"""Counts in messages."""


def counted(count: int, noun: str) -> str:
    """Such as "1 class" and "1,000 classes". For regular nouns."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('s', 'ch', 'x')) else 's'}"
