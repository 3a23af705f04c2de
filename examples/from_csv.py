"""From a spreadsheet export to a decision, with no simulator and no propensities."""

import numpy as np
import pandas as pd

import opegym

# A made-up clinic. Doctors treat severe cases more often, so treatment looks harmful in the raw data.
rng = np.random.default_rng(0)
age, severe = rng.uniform(20, 90, 5000).round(1), rng.random(5000) < 0.4
treated = rng.random(5000) < np.where(severe, 0.8, 0.25)
outcome = 5 - 3 * severe - age / 50 + treated * np.where(severe, 1.5, -0.5) + rng.normal(size=5000)
visits = {
    "Age": age,
    "Severity": np.where(severe, "severe", "mild"),
    "Care": np.where(treated, "treat", "wait"),
    "Outcome": outcome,
}
pd.DataFrame(visits).to_csv("visits.csv", sep=";", decimal=",", index=False)

log = opegym.read_log(
    "visits.csv", observation=["age", "severity"], action="care", reward="outcome"
)


def treat_severe(patient):
    return {"treat" if patient["Severity"] == "severe" else "wait": 1}


policies = {"treat everyone": "treat", "treat nobody": "wait", "treat the severe": treat_severe}
report = opegym.report(log, policies=policies)
print(report.result)
report.save("decision.html")
