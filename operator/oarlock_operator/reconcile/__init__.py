"""The loop around `plan`: gathers what it needs, and carries out what it says."""
