"""The budget policy on simulated machines: python -m benchmarks.simulated_budget [SEEDS]"""

import sys

from tests.support.machines import MACHINES, PHASES, simulate

if __name__ == "__main__":
    print("machine, rows, quality: least share of the best fixed size, least of plain, most switches, steps drafting")
    for name, machine in MACHINES.items():
        runs = [simulate(machine, seed) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 5)]
        for (rows, quality), phases in zip(PHASES, zip(*runs, strict=True), strict=True):
            best, plain = map(min, zip(*(phase.ratios(machine) for phase in phases), strict=True))
            switches, share = max(p.switches for p in phases), max(p.drafting_steps / p.steps for p in phases)
            print(f"{name}, {rows}, {quality}: {best:.3f} {plain:.3f} {switches} {share:.0%}", flush=True)
