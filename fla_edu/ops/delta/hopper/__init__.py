"""The delta rules on Hopper: one kernel for the forward and one for the backward, in which warps have jobs.

The portable kernels take turns: all their warps load, then all multiply, and the inverse is a launch of its own. Here
a *mover*, a *solver* and a *scanner* work on different chunks at once, and hand them on in shared memory. Plain Triton
cannot say that, so these kernels are in Gluon.

Read `engine/hopper/choice.py` for the calls that they take, then `forward.py` and `backward.py`.
"""
