"""The quantizer's tuned constants.

The statistical ones were chosen by cross-validation on the calibration images of the benchmark networks, never on their
evaluation images. The prices of speed come from profiles in ONNX Runtime. benchmarks/ablation.py shows what each step
gains.
"""

# Clipping ranges. Neighbouring positions are alike, so n of them count as n to this power of independent values.
INDEPENDENCE = 0.75
# The extremes of this many values need no margin. With fewer, the margin is a share of an extreme's distance from the
# mean, and a larger share of what lies beyond four standard deviations.
ENOUGH_VALUES, MARGIN, FAR_MARGIN = 2e5, 0.15, 0.4
# On a target with 16-bit tensors, the far margin grows by up to this much, and by half of it where a tensor's rounding
# causes that noise. The 16-bit tensors themselves get twice their range.
SPARE_MARGIN, NOISE_AT_HALF_SPARE, WIDE_HEADROOM = 2.0, 3e-5, 2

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

# The price of speed. A change that removes less than this share of the noise is not worth a node or a slower kernel.
NEGLIGIBLE, WORTH_A_LAST_MUL = 0.002, 0.01
# Finer weights go to layers whose share of the noise is this many times their share of the work.
NOISE_FOR_WORK = 1.5
# A scale for each token takes as long as this many multiply-adds for each value of a layer's input and of its output.
# It has to gain this many dB for doubling the time of all layers, and in proportion for less.
TOKEN_MACS, TOKEN_DB = (100, 50), 5.0
# Unasked, layers stay float only in a model that is estimated to be poorer than 23 dB, and only if that gains 1 dB
# more than the 0.4 dB that each percent of the work in float is charged.
POOR_NOISE, WORTHWHILE_DB, DB_FOR_ALL_WORK = 0.005, 1.0, 40.0
# In a better model, up to 40 dB, they do if they cause nine tenths of the noise.
HARMLESS_NOISE, NEARLY_ALL_DB = 1e-4, 10.0
# Unasked, up to a fifth of the activation tensors get 16 bits, and up to half if the result is then poorer than 18 dB.
# Each percent of them must gain 0.02 dB.
USUALLY_WIDE, MOST_WIDE, DB_FOR_MOST_WIDE, DB_FOR_ALL_WIDE = 0.2, 0.5, 18.0, 2.0
# A float layer keeps 8-bit weights if they cause no more than this share of the noise.
STORED_NOISE = 0.02
# A float layer costs conversions on both sides, however little it multiplies.
LEAST_WORK = 0.005
# Where no layer may stay float, a block of copied channels must remove this many times its share of the time in noise,
# and this much at least.
NOISE_FOR_COPIES, WORTH_COPIES = 0.75, 0.03
