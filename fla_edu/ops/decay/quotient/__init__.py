"""Linear attention with its normaliser, for 16-bit inputs: the scan, with one more column of values that are all 1.

That column is never in memory. A state is `[K, V + 1]`, with `z`, the sum of the keys, in its last column.

    forward     o_i = inverse_i sum_j (q_i . k_j) v_j        inverse_i = 1 / (sum_j q_i . k_j + EPSILON / scale)
    backward    dq_i = inverse_i sum_j (do_i . v_j - shift_i) k_j        shift_i = do_i . o_i
                dk_j = sum_i (do_i . v_j - shift_i) inverse_i q_i
                dv_j = sum_i (k_j . q_i) inverse_i do_i

`do . v` and the shift nearly cancel whenever the keys or the values have a mean, and 16-bit roundings would bury what
is left. So `o` is saved in float32, a score is shifted before it is rounded, and states and scores take two
products each: rounded, and then what the rounding lost.
"""
