"""PaTH's leaves and its three loops of attention for Hopper, in Gluon. They use the buffers of the portable kernels.

    leaves                                  steps 1 to 5 in one kernel
    attention, attention_backward           the loops. Their tiles go on arriving from one level to the next
    stream, rows                            the chunks that a program meets, and those that it owns

No warp has a job of its own here. While one program makes its weights, the others on its multiprocessor multiply.
"""
