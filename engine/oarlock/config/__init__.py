"""Settings, and what is known of a checkpoint before its weights are read."""
