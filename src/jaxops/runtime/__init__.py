"""The ways to run a graph: eager calls, Session, converted functions and loaded models."""
