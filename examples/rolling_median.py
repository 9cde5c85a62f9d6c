"""Compile a constrained geometric median once, and solve it for each window of flight delays."""

from pathlib import Path

import cvxpy as cp
import numpy as np

import sdpmean as sm

path = Path(__file__).with_name("flight_delays.csv")
delays = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(1, 6))

scaling = sm.formulations.Scaling.of(delays)
window = cp.Parameter((60, 5))
model = sm.formulations.geometric_median(window)
minutes = scaling.to_data(model.variables["x"])
problem = model.problem([minutes >= -5])

print("A problem that is compiled once:" if problem.is_dpp() else "Not DPP:")
for start in range(0, 301, 60):
    window.value = scaling.points(delays[start : start + 60])
    problem.solve(solver="CLARABEL")
    print(f"  days {start + 1:>3} to {start + 60:>3}: {minutes.value.round(1)}")
