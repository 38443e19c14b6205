"""Chooses the upgrades: first by the estimate, and then, if the file falls short, by trying."""

from collections.abc import Iterable

from quantkit.data.dataset import Batch
from quantkit.errors import ModelError
from quantkit.graph.edit import describe, is_op
from quantkit.graph.traits import LAYER_OPS
from quantkit.plan.plan import Plan
from quantkit.plan.upgrades import Kind, Upgrades, nodes_with
from quantkit.quantization import tuning
from quantkit.quantization.checks.candidate import Candidate, check_file
from quantkit.quantization.checks.checker import Checker, Written
from quantkit.quantization.planning import Planner
from quantkit.quantization.upgrades.goals import Budget, Unbroken
from quantkit.quantization.upgrades.offers import offers
from quantkit.quantization.upgrades.ranking import Choice, ranked
from quantkit.quantization.upgrades.search import Try, search
from quantkit.quantization.weights.sequential import round_weights


def first_plan(planner: Planner) -> Plan:
    """With the upgrades that are worth their price. A budget leaves 8 bits only as far as it has to."""
    plain, job = planner.plain, planner.job
    if not (plain.placement.layers or plain.stored_bits):
        reasons = (f"{describe(n)}: {why}" for n, why in plain.placement.float_reasons.items() if is_op(n, *LAYER_OPS))
        found = next(
            (f"Its layers all stay float, as does {r}." for r in reasons), "It has no layers outside If or Loop."
        )
        raise ModelError(f"The model has nothing to quantize. {found} Check the samples, or keep the float model.")
    if not planner.sensitivity.channels:
        return plain
    without = (*planner.calibration.placed.target.last_resorts, *((Kind.FLOAT, Kind.WIDE) * job.options.has_budget))
    work, price = planner.calibration.workload.macs, tuning.PRICE_DB * job.effort.price

    def is_mostly_int8(upgrades: Upgrades) -> bool:
        return sum(map(work.__getitem__, nodes_with(upgrades, Kind.FLOAT))) <= tuning.MOST_FLOAT * sum(work.values())

    choices = ranked(offers(planner, without), allows=is_mostly_int8)
    return planner.plan(max(choices, key=lambda choice: choice.worth(price)).upgrades)


def good_enough(first: Candidate, planner: Planner, checker: Checker, batches: Iterable[Batch]) -> Candidate:
    """The first file if it will do, or else one with more upgrades. Raises a BudgetError if there is none."""
    job, options, calibration = planner.job, planner.job.options, planner.calibration
    budget = Budget(checker, batches, options.min_sqnr, options.max_drop)
    goal = budget if options.has_budget else Unbroken(tuning.PRICE_DB * job.effort.price)
    first, missing_db = goal.judge(first, is_first=True)
    if missing_db <= 0 or first.rounded is None:
        return first

    def attempt(choice: Choice, failure: Try) -> Try | None:
        earlier = failure.candidate.rounded
        plan = planner.plan(choice.upgrades, earlier.plan if earlier else None)
        if not (plan.placement.layers or plan.stored_bits):
            return None  # That would be the float model.
        job.progress(f"{goal.why(failure)}; trying upgrades that cost {choice.cost:.0%} more time", 0, None)
        rounded, like = round_weights(plan, calibration, job, earlier), first.written
        candidate = check_file(
            Written(rounded.model, like.target, like.reference, like.shapes), checker, rounded, calibration
        )
        candidate, missing_db = goal.judge(candidate)
        return Try(candidate, choice.cost, missing_db)

    offered = offers(planner)
    given = first.rounded.plan.upgrades.intersection(offered.expenses)
    return goal.best(search(offered, given, Try(first, offered.cost(given), missing_db), attempt))
