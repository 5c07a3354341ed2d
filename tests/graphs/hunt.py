"""The long mode: `python -m tests.graphs.hunt FIRST COUNT` prints each failing seed with a shrunk graph."""

import argparse
import collections
import random
import sys
from dataclasses import replace

import jax

from tests.graphs.drawing import draw
from tests.graphs.oracle import intermediates
from tests.graphs.trials import TRIALS, Outcome, applies, attempt


def shrink(trial, case, verdict):
    """A part of the graph that fails in the same way: one early output, and inputs as late as can be."""

    def first_failing(candidates):
        for candidate in candidates:
            found = attempt(trial, candidate)
            if found.outcome is verdict.outcome:
                return candidate, found
        return None

    results = [node.output[0] for node in case.nodes if node.output[0] not in case.unbounded]
    endings = (replace(case, outputs=[name]).pruned() for name in dict.fromkeys([*results, *case.outputs]))
    case, verdict = first_failing(endings) or (case, verdict)
    for name in reversed(results):
        is_inside = any([name] == list(node.output) for node in case.nodes) and name not in case.outputs
        if is_inside and case.tensors[name].size:
            case, verdict = first_failing([_cut_at(case, name)]) or (case, verdict)
    return case, verdict


def _cut_at(case, name):
    feeds = [feed | {name: intermediates(case, feed)[name]} for feed in case.feeds]
    nodes = [node for node in case.nodes if name not in node.output]
    return replace(case, nodes=nodes, inputs=[*case.inputs, name], feeds=feeds).pruned()


def hunt(seeds, trials, *, trials_per_seed, shrinks):
    tally = {name: collections.Counter() for name in trials}
    for seed in seeds:
        case = draw(seed)
        chosen = [name for name in trials if applies(TRIALS[name], case)]
        if trials_per_seed < len(chosen):
            chosen = random.Random(f"trials {seed}").sample(chosen, trials_per_seed)
        verdicts = {name: attempt(TRIALS[name], case) for name in chosen}
        for name, verdict in verdicts.items():
            tally[name][verdict.outcome] += 1
        if failed := [name for name, verdict in verdicts.items() if verdict.failed]:
            verdict = verdicts[failed[0]]
            print(f"seed {seed} fails in {', '.join(failed)}; its patterns: {', '.join(case.patterns)}")
            if shrinks:
                case, verdict = shrink(TRIALS[failed[0]], case, verdict)
            print(f"{failed[0]}: {verdict.reason}\n{case.text()}\n", flush=True)
        jax.clear_caches()
    return tally


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.graphs.hunt", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--per-seed", type=int, default=len(TRIALS), help="run fewer trials on each graph")
    parser.add_argument("--no-shrink", action="store_true")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    tally = hunt(seeds, arguments.trials, trials_per_seed=arguments.per_seed, shrinks=not arguments.no_shrink)
    for name, counts in tally.items():
        print(f"{name}: " + ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome))
    return any(counts[Outcome.WRONG] or counts[Outcome.CRASHED] for counts in tally.values())


if __name__ == "__main__":
    sys.exit(main())
