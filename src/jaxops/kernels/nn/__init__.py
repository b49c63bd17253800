"""Layers of neural networks: activations, convolutions, pooling, normalisation and losses."""
