"""Ops that serve control flow. Branches, loops and calls themselves belong to the compiler."""
