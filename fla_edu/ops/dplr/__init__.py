"""Diagonal plus low rank: one vector reads the state, and another writes what it found. Lesson 21.

Read `naive.py` for the mathematics, then `forward.py` and `backward.py`. The decays inside a chunk are those of
`channel/`. `relatives.py` has the published rules that are cases of this one, and `gdn2/` and `comba/` speed two up.
"""
