"""Modules that PyTorch lacks. The code generator copies those that a net uses into its source.

They may need nothing but torch and each other, by the imports that the template provides.
A keyword-only parameter is an option, which is left out of the copy if the net never gives it;
`lower/helpers.py` says how to write one.
"""
