"""From a seed to a case."""

import functools
import itertools
import random

import numpy as np

from tests.graphs.builder import Builder
from tests.graphs.case import Case, walk
from tests.graphs.patterns import PATTERNS

OPSETS = (9, 11, 13, 17, 21)
FEWEST_NODES, MOST_NODES = 10, 25


@functools.lru_cache(maxsize=512)
def draw(seed):
    """Consecutive seeds feature each pattern in turn, among others that are drawn freely."""
    featured = PATTERNS[seed % len(PATTERNS)]
    choices = random.Random(seed)
    opset = choices.choice([opset for opset in OPSETS if opset >= featured.since])
    float_type = np.float16 if choices.random() < 0.15 else np.float32
    for attempt in itertools.count():
        case = _attempt(Builder(Case(opset), f"{seed} {attempt}", float_type), featured)
        if FEWEST_NODES <= len(case.nodes) <= MOST_NODES:
            return case
    raise AssertionError("unreachable")


def _attempt(builder, featured):
    case = builder.case
    available = [pattern for pattern in PATTERNS if pattern.since <= case.opset]
    frequencies = [pattern.frequency for pattern in available]
    wanted_nodes, featured_place = builder.random.randint(FEWEST_NODES, 20), builder.choice(0, 1, 1, 2)
    while len(case.nodes) < wanted_nodes or len(case.patterns) <= featured_place:
        (other,) = builder.random.choices(available, frequencies)
        pattern = featured if len(case.patterns) == featured_place else other
        case.patterns.append(pattern.write.__name__)
        result = pattern.write(builder)
        builder.results += result if isinstance(result, list) else [result]

    read = {name for node in walk(case.nodes) for name in node.input}
    unread = [x for x in builder.results if x.name not in read]
    exposed = [builder.choice(*builder.intermediates()) for _ in range(builder.choice(0, 0, 1, 2))]
    case.outputs = list(dict.fromkeys(x.name for x in (*unread, *exposed)))
    return case.pruned()
