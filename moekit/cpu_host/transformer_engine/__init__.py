"""A stand-in for the `transformer_engine` package, in plain torch and with no quantisation.

Megatron's own wrappers are built on it as they are on the real one. So a spec's modules have the GPU job's classes,
parameters and checkpoint entries. package.py makes it importable.
"""
