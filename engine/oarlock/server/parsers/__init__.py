"""Reasoning and tool calls, read from the text of a reply as it streams."""
