class StartError(ValueError):
    """A start that would fail in the same way every time. Its message is one sentence for the user."""
