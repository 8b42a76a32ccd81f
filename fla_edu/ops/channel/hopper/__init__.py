"""GLA, KDA and Oja's rule on Hopper: one kernel for the forward, and one for the backward.

The portable kernels pass decayed copies of `q` and `k`, the updates and the states' gradients to each other through
memory, and that traffic is most of their time. Here all of those stay on the multiprocessor.

Read `delta/hopper/` first, whose teams these have. Then `forward.py` and `backward.py`.
"""
