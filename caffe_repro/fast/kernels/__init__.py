"""Triton kernels. They are checked under Triton's interpreter and compiled for Hopper, but have never run on a GPU.

So nothing imports them unless `fast.opt_in` says that the user has asked for them.
"""
