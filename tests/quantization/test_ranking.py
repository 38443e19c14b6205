"""One ranking orders all kinds of upgrade, and the search along it ends."""

from itertools import pairwise

import numpy as np
import pytest

import quantkit
from quantkit.plan.ranking import Expense, Offers, Remedy, ranked
from quantkit.plan.upgrades import Kind, Upgrade
from quantkit.quantization import tuning
from quantkit.quantization.upgrades import search
from quantkit.quantization.weights import reconstruction
from tests.quantization.networks import images
from tests.quantization.test_budget import NAMES, touchy_network


def random_offers(seed, count=12):
    """A chain in which each source has a remedy of one upgrade, and a better one that takes its neighbour's too."""
    random = np.random.default_rng(seed)
    upgrades = [Upgrade(Kind.FLOAT, str(index)) for index in range(count + 1)]
    remedies = [
        Remedy(frozenset(upgrades[index : index + size]), {index: random.random() / size**3})
        for index in range(count)
        for size in (1, 2)
    ]
    expenses = {upgrade: Expense(*random.random(3)) for upgrade in upgrades}
    return Offers(dict(enumerate(random.random(count) ** 4)), remedies, expenses)


def noise_with(offers, chosen):
    met = [remedy.left for remedy in offers.remedies if remedy.needs <= chosen]
    return sum(noise * min([1, *(left.get(source, 1) for left in met)]) for source, noise in offers.noise.items())


@pytest.mark.parametrize("seed", range(5))
def test_each_step_removes_the_most_noise_for_its_cost(seed):
    offers = random_offers(seed)
    choices = list(ranked(offers))
    assert choices[-1].upgrades == set(offers.expenses)
    for before, after in pairwise(choices):
        extras = {remedy.needs - before.upgrades for remedy in offers.remedies} - {frozenset()}
        rates = {e: (before.noise - noise_with(offers, before.upgrades | e)) / offers.cost(e) for e in extras}
        assert rates[after.upgrades - before.upgrades] == pytest.approx(max(rates.values()))
        assert after.noise == pytest.approx(noise_with(offers, after.upgrades))


def test_what_is_not_allowed_is_passed_over():
    offers = random_offers(0)
    barred = next(iter(list(ranked(offers))[1].upgrades))
    *_, last = ranked(offers, allows=lambda upgrades: barred not in upgrades)
    assert barred not in last.upgrades and len(last.upgrades) >= len(offers.expenses) - 2


@pytest.mark.parametrize("needed", [1, 7, 150, 200, 999])
def test_a_search_ends_and_finds_a_file_wherever_there_is_one(needed):
    """The file passes from some number of upgrades on, whatever the estimate says."""
    offers = random_offers(1, 199)

    def attempt(choice, _):
        return search.Try(None, choice.cost, 3 if len(choice.upgrades) < needed else -3)

    tries = search.search(offers, frozenset(), search.Try(None, 0, 3), attempt)
    assert len(tries) <= 1 + tuning.TRIES
    assert any(each.missing_db < 0 for each in tries) == (needed <= 200)


def test_a_search_says_why_and_fits_only_the_layers_that_a_change_reaches(change_effort, monkeypatch):
    change_effort(upgrades=(Kind.FLOAT,))
    fitted, stages, fit = [], [], reconstruction.reconstruct_layer
    monkeypatch.setattr(reconstruction, "reconstruct_layer", lambda one, *r: fitted.append(one.name) or fit(one, *r))
    model, data = touchy_network(3), images(16)
    wanted = quantkit.quantize(model, data, exclude=NAMES[2:]).summary.sqnr_db - 6
    fitted.clear()
    result = quantkit.quantize(model, data, min_sqnr=wanted, progress=lambda stage, *_: stages.append(stage))
    assert {node.name for node in result.summary.float_nodes if node.has_weights} == set(NAMES[2:])
    assert fitted.count("one") == 1 < fitted.count("two")
    assert any(stage.startswith("The budget is missed by about") for stage in stages)
