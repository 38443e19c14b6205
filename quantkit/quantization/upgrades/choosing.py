"""Chooses the upgrades: first by the estimate, and then, if the file falls short, by trying."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile

from quantkit.data.dataset import Batch
from quantkit.errors import ModelError
from quantkit.evaluation.tasks.base import counted
from quantkit.graph.edit import describe, is_op
from quantkit.graph.traits import LAYER_OPS
from quantkit.plan.plan import Plan
from quantkit.plan.ranking import Choice, Offers, ranked
from quantkit.plan.upgrades import Kind, Upgrades, nodes_with
from quantkit.quantization import tuning
from quantkit.quantization.checks.candidate import Candidate, check_file
from quantkit.quantization.checks.checker import Checker, Written
from quantkit.quantization.planning import Planner
from quantkit.quantization.upgrades.goals import Budget, Unbroken, worth
from quantkit.quantization.upgrades.offers import offers
from quantkit.quantization.upgrades.remeasure import remeasured
from quantkit.quantization.upgrades.search import Try, search
from quantkit.quantization.weights.sequential import round_weights


def first_plan(planner: Planner) -> Plan:
    """With the upgrades that are estimated to be worth their price."""
    plain = planner.plain
    if not (plain.placement.layers or plain.stored_bits):
        reasons = (f"{describe(n)}: {why}" for n, why in plain.placement.float_reasons.items() if is_op(n, *LAYER_OPS))
        found = next(
            (f"Its layers all stay float, as does {r}." for r in reasons), "It has no layers outside If or Loop."
        )
        raise ModelError(f"The model has nothing to quantize. {found} Check the samples, or keep the float model.")
    return planner.plan(_worthwhile(planner, offers(planner)).upgrades) if planner.sensitivity.channels else plain


def good_enough(first: Candidate, planner: Planner, checker: Checker, batches: Iterable[Batch]) -> Candidate:
    """The first file if it will do, or else one with other upgrades. Raises a BudgetError if there is none."""
    options, effort = planner.job.options, planner.job.effort
    unbroken = Unbroken(effort, first.is_broken)
    goal = Budget(checker, batches, options.min_sqnr, options.max_drop) if options.has_budget else unbroken
    first, missing_db = goal.judge(first)
    surprises = first.surprises and bool(planner.sensitivity.channels)
    # Unfitted weights are often noisier than estimated, which alone is no reason to spend the time of a second file.
    if first.rounded is None or (missing_db <= 0 and (options.has_budget or not (surprises and effort.fits))):
        return first
    offered, tries = offers(planner), _Tries(planner, checker, goal)
    if surprises:
        planner.job.progress("The noise is not as estimated; measuring where it comes from", 0, None)
        offered = remeasured(offered, planner.plain, checker)
    if not (options.has_budget or first.is_broken):
        offered = _within_memory(offered)
    given = first.rounded.plan.upgrades.intersection(offered.expenses)
    start = Try(first, offered.cost(given), missing_db)
    if missing_db > 0:
        return goal.best(search(offered, given, start, tries.attempt))
    choice = _worthwhile(planner, offered)
    second = tries.attempt(choice, start) if choice.upgrades - given else None
    return unbroken.most_worth([start, second or start]).candidate


def _within_memory(offered: Offers) -> Offers:
    """Without what raises the peak on a target that is short of memory. A mere doubt is no reason for that."""
    barred = {upgrade for upgrade, expense in offered.expenses.items() if expense.memory > tuning.COST_OF_FLOAT}
    return replace(offered, remedies=[remedy for remedy in offered.remedies if barred.isdisjoint(remedy.needs)])


def _worthwhile(planner: Planner, offered: Offers) -> Choice:
    """The start of the ranking that is worth most. A budget leaves 8 bits only as far as it has to."""
    work, job = planner.calibration.workload.macs, planner.job
    barred = {*planner.calibration.placed.target.last_resorts, *(Kind.FLOAT, Kind.WIDE) * job.options.has_budget}
    most_float, free = tuning.MOST_FLOAT * sum(work.values()), planner.plain.upgrades
    remedies = [remedy for remedy in offered.remedies if barred.isdisjoint(each.kind for each in remedy.needs - free)]

    def is_mostly_int8(upgrades: Upgrades) -> bool:
        return sum(map(work.__getitem__, nodes_with(upgrades - free, Kind.FLOAT))) <= most_float

    choices = ranked(Offers(offered.noise, remedies, offered.expenses), allows=is_mostly_int8)
    return max(
        takewhile(lambda choice: choice.cost < tuning.COST_OF_FLOAT, choices),
        key=lambda choice: worth(choice.noise, choice.cost, job.effort),
    )


@dataclass(frozen=True)
class _Tries:
    planner: Planner
    checker: Checker
    goal: Budget | Unbroken

    def attempt(self, choice: Choice, failure: Try) -> Try | None:
        """Steps 4 to 6 again, for what differs from the failure. None if that would give the float model."""
        job, calibration, earlier = self.planner.job, self.planner.calibration, failure.candidate.rounded
        plan, like = self.planner.plan(choice.upgrades, earlier.plan if earlier else None), failure.candidate.written
        if not (plan.placement.layers or plan.stored_bits):
            return None
        job.progress(f"{self.goal.why(failure)}; trying {counted(len(choice.upgrades), 'upgrade')}", 0, None)
        rounded = round_weights(plan, calibration, job, earlier)
        written = Written(rounded.model, like.target, like.reference, like.shapes)
        candidate, missing_db = self.goal.judge(check_file(written, self.checker, rounded, calibration))
        return Try(candidate, choice.cost, missing_db)
