"""The limits of `history`, each with the nearest that a healthy run came to it.

The figures are those that tests/history/measure.py prints: 14 series of checkpoints of 12 small
training runs, each sampled in 12 ways. A weight's size and its move are both root mean squares.
"""

# --- Jumps ---

# A move over the weight's largest earlier one. Healthy: up to 4.4.
JUMP = 10.0
# The same where it has moved only once. Healthy: up to 12. A first move that is this far beyond
# the later ones has to be within OVER_PEERS.
JUMP_AFTER_ONE = 30.0
# The same for a settled weight that now moves by over HALF. Healthy: up to 1.4.
JUMP_OF_HALF = 2.0
# A weight is settled if its first move was below this share of its size. It is a definition.
SETTLED = 0.1
# A move beyond this share of a weight's size leaves little of it. It is a definition.
HALF = 0.5
# No move below this share of a weight's size is a jump. It is a definition.
LEAST_JUMP = 1e-4
# A move over the median move of the other weights. Healthy ones from near zero: up to 9.9.
OVER_PEERS = 30.0
# The share of a move by which a weight shrinks, if it only decays. That is 1 but for rounding.
DECAY = 0.99

# --- Damage ---

# The likeness of a weight's values before and after. It is about 0 when remade. Healthy: from 0.33.
UNRELATED = 0.2
# For n elements, the limit is at least this over sqrt(n), which is the scatter of that likeness.
# Healthy: from 3.3.
CHANCE = 2.0
# The factor by which a weight's size grows or shrinks. Healthy: up to 3.8.
RESCALED = 10.0
# Those two spare what began near zero. Its size before, in median moves of the other weights:
NEAR_ZERO_VECTOR = 10.0  # healthy: up to 3.1
NEAR_ZERO_WAVERING = 2.0  # healthy: up to 0.66
NEAR_ZERO_MATRIX = 1.5  # healthy: up to 0.39
# The factor by which such a matrix has grown. Healthy: from 4.9.
GROWN = 3.0
# The distance to an earlier checkpoint, over that to the previous one. Healthy: from 0.61.
FELL_BACK = 0.4
# That limit holds for moves of at least this many median moves. Below, a bias before a batch norm
# came to 0.27 in a healthy Lightning run, at 0.33 median moves.
DRIVEN = 0.5
# The share of a weight's elements that become zero. A shard of 64 ranks is 0.016. Healthy: none.
ZEROED_SHARE = 0.01
# Elements. Among fewer, chance gives two random tensors a likeness of over 0.5 too often.
FEWEST_ELEMENTS = 16

# --- Others ---

# The share of -inf in a mask whose other values vary. A causal one of 2 by 2 has this, others more.
MASKED_SHARE = 0.25
# The share of elements that a step in half precision may be expected to change, and change none.
FADED = 0.01
