"""The quantizer's tuned constants, which were chosen on the benchmark networks' calibration images.

`python benchmarks/ablation.py --steps --constants NAME` halves and doubles one. The prices of time come from profiles.
"""

# Clipping ranges. Neighbouring positions are alike, so n of them count as n to this power of independent values.
INDEPENDENCE = 0.75
# The extremes of this many values need no margin. With fewer, the margin is a share of an extreme's distance from the
# mean, and a larger share of what lies beyond four standard deviations.
ENOUGH_VALUES, MARGIN, FAR_MARGIN = 2e5, 0.15, 0.4
# On a target with 16-bit tensors, the far margin grows by up to this much, and by half of it where a tensor's rounding
# causes that noise. The 16-bit tensors themselves get twice their range.
SPARE_MARGIN, NOISE_AT_HALF_SPARE, WIDE_HEADROOM = 2.0, 3e-5, 2
# A quiet channel's range grows to this share of what most cost, and by the second figure times the doubt.
LEAST_ROOM, QUIET_ROOM = 0.1, 1.1

# Sensitivity. Rounding errors are not quite independent: a flat region is rounded the same way everywhere.
COHERENT_SHARE = 0.01
# What flat regions are measured to add counts by half, since the bias takes some of it, and up to this multiple.
FLAT_SHARE, MOST_FLAT = 0.5, 6
# A channel that is switched off on a few samples may be on for others, so no slope is taken as quite zero.
LEAK = 0.05
# An output channel with less than this share of the mean channel's energy counts as if it had that much.
QUIET = 0.1

# Weights. The share of their rounding noise that error feedback leaves.
LEFT_BY_ERROR_FEEDBACK = 0.5
# A Hessian is damped by a share of its mean diagonal, and by two more that grow with its inputs for each row seen.
DAMPING, CHANCE_DAMPING, OWN_DAMPING = 0.003, 0.6, 0.4
NEIGHBOUR_CORRELATION = 0.8

# Upgrades. Doubling a model's time, or its size, has to gain this many dB.
PRICE_DB = 7.0
# Noise is counted as if this much were added to it, so that little is paid for more than 30 dB.
HARMLESS_NOISE = 1e-3
# However many upgrades a file has, it costs no more than the float model does.
COST_OF_FLOAT = 2.0
# Unasked, float layers may take this share of the multiply-adds.
MOST_FLOAT = 0.08
# An int8 node takes this many multiply-adds' time for each value that it reads or writes, and for this many at least.
MACS_A_VALUE, FEWEST_VALUES = 25, 2000
# A Mul for channel factors has to remove this share of the noise.
WORTH_A_NODE = 0.002
# A float node with fewer weights keeps them exact. Those of unknown noise get 16 bits if under this share of all.
FEWEST_STORED, SLIGHT_SIZE = 8192, 0.1
MOST_COPIES, MOST_BLOCKS = 8, 16

# The search. It begins on finding this many times the estimated noise, or this drop on too few samples to prove it.
SURPRISE, SUSPECT_DROP = 4, 25
# A file that is not close is taken to be short of this SQNR, and by this much at least.
CLOSE_DB, LEAST_MISSING_DB = 20.0, 3.0
# It ends after so many files, or with one that passes by this little, or costs this little more than one that fails.
TRIES, NEAR_DB, NEAR_COST = 5, 1.0, 0.02
