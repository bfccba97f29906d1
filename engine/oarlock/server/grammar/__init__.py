"""Structured output: from the fields of a request to a mask for each token."""
