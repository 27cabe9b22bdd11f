"""The mathematics of the common layers, which the operators of every file format call.

An image has the axes (batch, channel, *spatial). Axes are given as numbers from 0.
"""
