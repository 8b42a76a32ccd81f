"""PaTH's leaves and its three loops of attention for Hopper, in Gluon. They use the buffers of the portable kernels.

    leaves, leaves_backward                 steps 1 to 5 in one kernel, and steps 11 to 14 in another
    attention, attention_backward           the loops. Their tiles go on arriving from one level to the next
    stream, rows, inputs                    the chunks that a program meets, those that it owns, and a leaf's

No warp has a job of its own here. While one program makes its weights, the others on its multiprocessor multiply.
"""
