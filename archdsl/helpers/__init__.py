"""Modules that PyTorch lacks. The code generator copies those that a net uses into its source.

They may need nothing but torch and each other, by the imports that the template provides.
"""
