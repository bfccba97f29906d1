"""From a checkpoint to a `Model`: `spec` says what it is, and `load` builds one rank's shard of it."""
