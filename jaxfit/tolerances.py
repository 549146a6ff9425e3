"""The thresholds that solvers and verdicts share. One that a single file needs is named there."""

# Distances from the optimum, in standard errors.
STATIONARY = 1e-3  # nearer than this is a success: no inference could tell the difference
POLISHED = 5e-10  # where one fit stops, which gives NIST's certified values to 8 digits
REFITTED = 1e-6  # where a refit stops, so that its cost is exact to about 1e-12 variances

# Variance inflation factors.
ILL_CONDITIONED = 1e8  # the normal equations have lost half their digits
RIDGE = 1e10  # a nonlinear fit may only have slowed down, on its way to infinity
SINGULAR = 1e18  # only the singular values can tell

# Multiples of `Outcome.rounding`, the sum of squares that rounding the inputs would cause.
UNRESOLVED = 1e2  # a change in cost that is within ten roundings of each value
EXACT = 1e4  # a cost that a model's own arithmetic, of up to a hundred roundings, could leave
FAINT = 1e6  # a parameter's whole effect, if it keeps under three digits above the rounding

# The relative size below which a column's own part is lost in error.
RANK_NOISE = 200  # in units of the dtype's epsilon
NUMERICAL_RANK_NOISE = 1e-7  # for finite differences

WIDE = 32  # parameters; with more, matrix routines beat column-by-column work
LONG = 1 << 16  # rows; a fit with more is read in slabs
