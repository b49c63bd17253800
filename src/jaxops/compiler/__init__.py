"""From a graph to something that runs, one pass a file. docs/architecture.md gives the order."""
