"""Goes further down the ranking until a file is good enough, in a bounded number of tries."""

from collections.abc import Callable
from typing import NamedTuple

from quantkit.plan.ranking import Choice, Offers, ranked
from quantkit.plan.upgrades import Upgrades
from quantkit.quantization import tuning
from quantkit.quantization.checks.candidate import Candidate


class Try(NamedTuple):
    """A file, what its upgrades cost, and about how many dB it is short of good enough."""

    candidate: Candidate
    cost: float
    missing_db: float


# Makes a choice's file from an earlier one, and says how it fared.
Attempt = Callable[[Choice, Try], Try | None]


def search(offers: Offers, given: Upgrades, first: Try, attempt: Attempt) -> list[Try]:
    """All tries. Each aims by the estimate, from where the last failure was measured to be. The last takes all."""
    choices, tries = list(ranked(offers, given)), [first]
    failing, failure, passing = 0, first, len(choices)
    while failure.missing_db > 0 and passing - failing > 1 and len(tries) <= tuning.TRIES:
        between = range(failing + 1, passing)
        if passing < len(choices):
            middle = (choices[failing].cost + choices[passing].cost) / 2
            at = min(between, key=lambda index: abs(choices[index].cost - middle))
        else:
            # The estimate has been too hopeful once for each failure, so it is trusted less each time.
            wanted = choices[failing].noise / 10 ** ((failure.missing_db + tuning.NEAR_DB / 2) * len(tries) / 10)
            at = next((i for i in between if choices[i].noise <= wanted and len(tries) < tuning.TRIES), between[-1])
        if (result := attempt(choices[at], failure)) is None:
            del choices[at:]
            passing = min(passing, at)
            continue
        tries.append(result)
        if result.missing_db > 0:
            failing, failure = at, result
        elif result.missing_db > -tuning.NEAR_DB or choices[at].cost - choices[failing].cost < tuning.NEAR_COST:
            break
        else:
            passing = at
    return tries
