"""Based: attention weights 1 + s + s^2 / 2, which second-order Taylor features turn into a state of fixed size.

Read `naive.py` for the mathematics, then `forward.py` and `backward.py` for its steps 1 to 3 in Triton, and `states.py`
for step 4. A state is too large for the registers, so this family does not use the engine: it stores a state between
intervals of tokens (`intervals.py`), and makes the features a tile at a time (`features.py`). `units.py` keeps float16
in range, and can wait for a second reading. Lesson 05.
"""
