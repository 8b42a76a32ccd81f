"""PaTH's three loops of attention for Hopper, in Gluon. They read and write the buffers of the portable ones.

What Gluon adds here: tiles go on arriving from one level to the next, a program's own rows stay in registers, and the
exponentials run while the tensor cores work.
"""
