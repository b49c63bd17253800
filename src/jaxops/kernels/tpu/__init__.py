"""The ops of graphs that were written for TPUs, or for several devices."""
