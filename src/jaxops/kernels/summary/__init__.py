"""Summaries for TensorBoard, and the writers of event files."""
