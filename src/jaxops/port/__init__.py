"""`jaxops port`: a model as plain JAX source. Only the command is public.

`reference` runs the graph and notes its shapes. `translate` spells each node as a statement, by the `rules`.
`outline` groups statements into functions, `sharing` merges the alike ones, `polish` makes them read well,
and `printing` and `module` write them. `porting` drives it all, and checks the result.
"""
