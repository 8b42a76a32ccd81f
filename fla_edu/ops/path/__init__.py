"""PaTH: softmax attention whose position encoding is a product of Householder matrices. Lessons 10 and 11.

    naive                                   the mathematics, in numbered steps. Start here
    api, records                            the public operators, and what they pass on
    butterfly                               the PyTorch back end
    forward, backward                       the order of the launches
    leaves, tree, attention                 the forward's kernels. Each file has a `_backward` beside it
    call, settings, chunks, meeting, units  what the kernels share: sizes, tiles, addresses, and float16's range
    spans, measuring, refusing              the sizes of rows; the units from them; NaN where the range is too short
    hopper/                                 the leaves and the attention again, in Gluon
    cache, decoding, decode                 the key cache; its checks and its PyTorch back end; its kernels
"""
