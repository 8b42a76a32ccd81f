"""Comba's own kernels. Its decay is one number for a head, so it needs none of DPLR's levels. Lesson 21.

It is the gated delta rule in which the guess has its own key, `p`, and comes before the decay:

    u_t = beta_t (v_t - S^T p_t)          S <- exp(g_t) S + k_t u_t^T          o_t = scale * S^T q_t

Read it beside `delta/`, whose steps and records it keeps. Its definition is its rewriting in `relatives.py`.
"""
