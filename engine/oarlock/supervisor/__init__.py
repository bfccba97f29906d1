"""The top process of a member. It starts, watches and restarts all the others, and imports no torch."""
