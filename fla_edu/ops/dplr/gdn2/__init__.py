"""GDN-2 on DPLR's kernels, with its rewriting done in one pass in each direction. Lesson 21."""
