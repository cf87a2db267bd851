"""Every size and threshold by which a fit makes its choices, each with its reason.

Work is counted as in `occamgp.inference.costs`: two cores do about 1e11 in a second. A number of
rows is one of distinct inputs, and an evaluation is one of an objective with its gradient.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Policy:
    """An estimator has one as its `policy`. Tests give it another, to reach long tables' code."""

    # --- The whole fit ---
    effort: float = 1.5e13  # two minutes of training, and as much again for the final solve
    # Rows between which the effort for products with K grows in proportion.
    effort_rows: tuple[int, int] = (200_000, 1_000_000)
    most_trained: int = 5  # candidates; the search has ranked them, so later ones seldom win
    # Past the exact sizes, a further candidate must promise these nats per row: errors 2% smaller.
    least_rival_gain: float = 0.02
    # Each class of a softmax has its own covariance to find, where one-hot codes share one.
    softmax_up_to: int = 2000  # rows times classes
    left_out_rows: int = 2000  # that check the calibration, to about half a percent
    left_out_neighbours: int = 63  # of each, where leaving it out exactly costs too much

    # --- Which method "auto" takes ---
    train_exactly_up_to: int = 2000  # rows; beyond, a bound's gradient is much the cheaper
    infer_exactly_up_to: int = 4000  # rows; one factorisation then still takes under a second
    dense_up_to: int = 8192  # rows (512 MB), for when a bound would cost more to tighten
    long_table: int = 60_000  # rows, above which the searches see only some
    fewest_products: int = 15  # with fewer, conjugate gradients get nowhere

    # --- Neighbours. A count is one less than a whole number of vector registers. ---
    fewest_neighbours: int = 15
    cheap_neighbours: int = 127  # up to here a doubling is taken for even a slight gain
    most_neighbours: int = 511  # a row costs their cube
    prediction_neighbours: int = 255  # and so does each new row
    largest_supernode: int = 1023  # rows that share neighbours, whose block then takes 200 MB
    steering_neighbours: int = 255  # the largest that repay their keep, as a preconditioner of CG
    neighbour_sample: int = 512  # rows that are enough to tell two counts apart
    vecchia_sample: int = 8192  # rows that bring training near the bound's optimum
    # If the farther half of the neighbours adds less than these nats per row, Vecchia's likelihood
    # has the same optimum as the bound,
    screened: float = 0.003
    nearly_screened: float = 0.015  # and if less than these, one that predicts as well
    local_sample: int = 64_000  # rows of a long table whose conditionals set the hyperparameters
    local_neighbours: int = 63  # the most that every row of such a table can be given
    local_inducing: int = 512  # for its bound, which is loose at any affordable number
    # Rows, beyond which other likelihoods try them too, and the nats per row by which they must
    # then beat inducing points, whose predictions are quicker.
    neighbours_from: int = 2000
    least_neighbour_gain: float = 0.001

    # --- Inducing points ---
    fewest_inducing: int = 64  # fewer save no time
    cheap_inducing: int = 1024  # up to here a doubling is taken for even a slight gain
    most_inducing: int = 4096  # each M x M matrix then takes 128 MB
    inducing_rounds: int = 5  # of choosing them again, as the hyperparameters leave them behind
    comparison_rows: int = 2048  # on which a long table compares them with neighbours

    # --- Conjugate gradients ---
    training_cg_steps: int = 150  # a warm start that needs more is at a poor point anyway
    final_cg_steps: int = 600  # only a guard: the effort or the tolerance ends a solve first
    cheap_solve: float = 3e11  # work, beyond which the final solve settles for less
    float32_from: int = 8192  # rows, below which the trial costs what float32 would save
    float32_margin: float = 5.0  # a whole product adds up longer sums than that trial does

    # --- Variational bounds ---
    first_inducing: int = 128  # enough to rank starts, and cheap enough for their curvature
    rows_per_point: int = 16  # in a batch; with fewer the points fit its noise
    batch_growth: int = 4  # a batch's error falls as 1 / rows, so doubling would show little
    elbo_rounds: int = 3  # of choosing the points again at one size
    one_batch: int = 32_768  # rows; M points make the noise too small by about M over this
    subset_rows: int = 1024  # on which starts are compared, as each needs its own q(u)
    # Points from which the inverse-free bound trains by minibatches, as L-BFGS is better but dear.
    probed_from: int = 1024
    probed_rows: int = 512  # of each; with fewer, a step's fixed M^2 work would outweigh theirs
    probed_steps: int = 400
    # Few inducing points favour smooth kernels, so these are compared at the size this work allows.
    kernel_comparison_work: float = 1.5e11

    # --- Regression on one-hot codes ---
    codes_search_rows: int = 1000  # whose exact evidence is cheap enough for many starts
    codes_training_rows: int = 3000  # and for one
    # Codes are not Gaussian, and their density gains by much that does not help to classify.
    codes_caution: float = 3.0  # by which each contrast multiplies what a change must gain
    codes_first_inducing: int = 512  # below twice as many rows, the exact solve is no dearer
    codes_left_out: int = 6000  # rows that calibrate; more would not move three parameters

    # --- The starts. A stage is (rows sampled, neighbours, most rounds of finding those). ---
    exact_search_up_to: int = 200  # rows; a factorisation is then as cheap as neighbours' blocks
    screening: tuple[int, int, int] = (2000, 15, 3)  # rough, as every start gets it
    refining: tuple[int, int, int] = (8000, 31, 2)  # closer, for the few that are left
    fewest_starts: int = 2  # beside the usual one: a wigglier fit is the commonest other optimum
    most_starts: int = 8
    screening_work: float = 1.1e10  # a tenth of a second, so that only small tables try them all
    glance: int = 8  # evaluations, after which a start or a change that shows no promise is dropped
    long_subset: int = 10_000  # rows of a long table that the search sees first
    long_sample: int = 4000  # and then, with their neighbours among all the rows
    search_neighbours: int = 31  # for such samples, and for learning a warp

    # --- The inputs ---
    compression_margin: float = 3.0  # nats that compressing an input must gain: odds of 20 to 1
    compression_work: float = 3e10  # after which the less relevant inputs are not tried
    subset_compression_work: float = 1e11  # likewise under a variational bound, which costs more
    most_shrunk_inputs: int = 20  # with more, a few that matter are found better by selection
    wide_from: int = 5  # inputs; fewer lengthscales cannot fit much noise
    wide_rows_per_input: tuple[int, int] = (10, 25)  # D inputs need D rows each, in these limits
    least_input_gain: float = 3.0  # nats for a lengthscale of its own, if log D is less
    wide_sample: int = 1000  # rows on which inputs are selected, by many exact evidences
    wide_work: float = 2e12  # twenty seconds, as the selection is most of such a fit
    # Inputs of equal weight each explain too little while the others are noise, so a few are freed
    # on trial: so many, each gaining these nats, within this work.
    most_on_trial: int = 4
    least_trial_gain: float = 1.0
    trial_work: float = 2e11
    subset_selection_work: float = 2.5e11  # for selecting inputs under a variational bound
    plenty_per_input: int = 100  # rows, with which every input gets its own lengthscale,
    most_free_inputs: int = 100  # unless their curvature would cost too much

    # --- The kernel's structure ---
    structure_from: int = 20  # rows; fewer cannot pay for a further term
    structure_exactly_up_to: int = 1200  # rows; beyond, only a season repays a sum's cost
    structure_sample: int = 2000  # rows whose conditionals then stand in for the evidence
    structure_inputs: int = 12  # the most for terms that bring a hyperparameter for each
    most_seasons: int = 3  # as for a day, a week and a year
    spectrum_inputs: int = 64  # each needs its own periodogram
    # About the nats that a line in a spectrum offers: worth a trial, worth one whatever the work,
    # and beyond any chance in the neighbours.
    surprises: tuple[float, float, float] = (3.0, 12.0, 400.0)
    structure_odds: float = 3.0  # against each further idea in a kernel, before any data
    structure_work: float = 3e10  # small, as most tables have none
    seasonal_work: float = 1e12  # once a season shows that this one has
    field_inputs: int = 4  # among more, rows are too far apart to show several scales
    field_sample: int = 32_000  # rows whose conditionals compare a field's kernels
    field_neighbours: int = 47  # half of them far
    field_margin: float = 3.0  # nats on that sample that a further term must gain, beside its price
    least_detail_gain: float = 0.002  # nats per row, for a term that makes each product dearer
    field_work: float = 1.5e12  # a small part of what products with K will take
    pseudo_data_rows: int = 20_000  # of Gaussian stand-ins, on which other likelihoods search
    # A structure has paid its penalty on the stand-ins, so the bound need only confirm this share.
    confirming_share: float = 1 / 3

    # --- Groups ---
    fewest_groups: int = 6  # fewer levels say little of how levels vary, and are only a category
    group_work: float = 3e11  # a few seconds, as most tables with such a column gain nothing

    # --- Several targets ---
    most_related: int = 12  # targets; each brings a loading for every latent function
    most_latent: int = 3  # functions that they share

    # --- Averaging over hyperparameters and kernels ---
    # Rows over which the mixture gives way to the mode. By then it adds about 2% to a variance.
    averaging_fades: tuple[int, int] = (500, 1500)
    components: tuple[int, int] = (8, 48)  # each costs a prediction as much as the mode does
    draws: tuple[int, int] = (64, 1536)  # the most give the integrated evidence to about 0.1 nats
    averaging_work: float = 2.5e10  # for 100 rows, at which a whole fit should take under a second
    averaging_rounds: int = 4  # in which the draws move from Laplace's guess to the posterior
    batched_up_to: int = 200  # rows; beyond, one factorisation outweighs the cost of a call

    # --- Kernels of ranks ---
    ranked_from: int = 40  # rows; fewer cannot show a step or an interaction
    most_ranked_inputs: int = 200  # each brings three hyperparameters, whose curvature is dense
    # Rows of a block whose exact evidence trains them. A row then costs about what 127 neighbours
    # do, and unlike those a block shows each input's whole effect.
    block_rows: int = 1000
    most_blocks: int = 9  # of a longer table; more would hardly move the hyperparameters
    ranked_handicap: float = 0.03  # nats per row: errors 3% larger on one block of several
    # Past the dense sizes such a kernel is slow, and must promise these nats per row.
    least_ranked_gain: float = 0.02

    # --- Series in time ---
    index_from: int = 12  # rows; fewer whole numbers are no sign of a time index
    series_rows: int = 5000  # that train a longer series' hyperparameters
    most_states: int = 110  # that a search gives a Kalman filter, whose cost is their square
    series_information: float = 1e6  # rows times states squared, beyond which BFGS is quicker
    series_draws: int = 800  # of the hyperparameters, whose posterior is near enough to normal
    series_components: int = 16  # with more, a forecast's error would fall by under half a percent
    short_series: int = 150  # rows; so few cannot settle a warp, or show a second short-term part
    # Nats by which no warp, and a logarithm, must beat such a series' square root. A logarithm
    # often fits better and forecasts worse, as it makes every trend exponential.
    root_margins: tuple[float, float] = (1.5, 30.0)

    # --- How the target is observed ---
    observed_from: int = 12  # rows; fewer say nothing of the errors' shape
    observation_margin: float = 3.0  # nats: odds of 20 to 1 for plain Gaussian noise
    pilot_exactly_up_to: int = 500  # rows, beyond which neighbours are quicker and do as well
    pilot_sample: int = 2000  # rows whose conditionals then train the pilot
    small_count: float = 10.0  # unless a tenth of the counts are this small, a warp serves as well
    most_outliers: float = 0.15  # of the rows; more are a second kind of row, and no accident
    outlier_rows_per_input: int = 10
    outlier_turns: int = 6  # each frees the rows that only an outlier nearby had made look wrong
    most_noise_inputs: int = 4  # that "auto" lets the noise vary with
    least_curve_gain: float = 0.02  # nats per row, below which intervals change by under a sixth

    # --- Warps and error bars ---
    warp_rows: int = 8000  # of a long table; a warp has only two parameters
    warp_turns: int = 12  # between the warp and the GP, which mostly settle in a few
    hessian_work: float = 3e11  # beyond which the average information stands in for the Hessian

    # --- Invariances ---
    # Shares of a range's limit that are tried at the start, as no gradient leads across a dip.
    scanned_shares: tuple[float, ...] = (0.25, 0.5, 1.0)
    minibatch_steps: tuple[int, int] = (120, 600)  # the fewest that settle, the most that pay
    minibatch_draws: int = 8  # of each input; the bound is unbiased with any number

    # --- Memory ---
    library_bytes: float = 6.5e8  # that Python, PyTorch and the compiler take
    least_room: float = 3e8  # bytes for the dense algebra of the searches
    # Rows of a streamed table on which all is chosen: one batch at least, and at most what the
    # effort can use.
    streamed_sample: tuple[int, int] = (4096, 200_000)
    block_cells: int = 2**20  # read at a time, which keeps a block's copies under 100 MB
    leg_blocks: int = 32  # that each rank reads between two sums, so that it seldom waits

    def effort_for(self, rows: int) -> float:
        first, last = self.effort_rows
        return self.effort * min(max(rows, first), last) / first
