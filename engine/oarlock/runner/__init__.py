"""Turns plans into tensors, runs the model and samples. Every rank has one."""
