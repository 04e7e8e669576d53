"""Inference for the neural networks."""
