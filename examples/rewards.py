"""A reward names the keywords that it wants, and returns one number or None for each completion."""


def brief(completions: list[str]) -> list[float]:
    """1 for an answer of five words or fewer, and less the longer it is."""
    return [min(1.0, 5 / len(words)) if (words := completion.split()) else 0.0 for completion in completions]
