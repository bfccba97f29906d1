"""Decides what each step computes. Plain data in and out: no torch, no clock."""
