"""Attention: one blockwise core, under the operators for training and for inference."""
