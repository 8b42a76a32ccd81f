"""Scores with the digits of float32, for the sequences and heads whose scores are large.

The other kernels round carried queries and keys to float16, which moves a score by about 1/4000 of its terms. That is
harmless for a score of 10, and changes the softmax for one of 1,000. They also take two short cuts that rely on small
scores: gates have a floor, and the backward adds `lse` to them.

`choice.py` marks the heads with large scores on the GPU, so the host does not know of them. These kernels are therefore
always launched, with few programs, which end at once if no head is marked. They make only the scores more exact: what
follows from `ds` goes into no exponent, and stays in float16.
"""
