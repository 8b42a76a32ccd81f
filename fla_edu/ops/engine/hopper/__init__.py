"""What Hopper's own kernels share, for the delta rules and for the per-channel gates. They are in Gluon. Lesson 20.

Each pass is one kernel, whose *teams* of warps have different jobs, and hand chunks on in shared memory. A family
writes the teams. `choice.py` says which calls take them.
"""
