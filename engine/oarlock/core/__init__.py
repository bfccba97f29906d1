"""The rank processes."""
