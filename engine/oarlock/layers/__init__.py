"""One rank's share of each kind of layer, written in the kernels' ops. Nothing here reads a checkpoint."""
