"""Sampling with vLLM, in servers or inside the training ranks, on weights that are read back and checked."""
