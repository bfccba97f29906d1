"""Processes for work whose cost a client chooses. They have limits, and can be killed."""
