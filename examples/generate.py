"""Writes the examples' synthetic data as CSV files: `generate.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

START, HOUR, DAY = 1_700_000_000, 3600, 86_400


def payments(n_rows=200_000, n_cards=2000, n_days=365):
    """Each card has its own pace, usual amount and shops. A thief pays several times in minutes, and more than usual.

    Owners have such bursts too, and what is a lot for one card is little for another, so no field alone gives a thief
    away. Returns the columns in order of time, and which payments were frauds.
    """
    rng = np.random.default_rng(1)
    pace, usual = rng.lognormal(0, 0.6, n_cards), rng.normal(3.5, 1.0, n_cards)
    is_theft = rng.random(n_rows) < 0.0015  # Of outings, each of which has one payment or more.
    lengths = np.where(is_theft, 2 + rng.poisson(2, n_rows), rng.geometric(0.85, n_rows))
    outing = np.arange(n_rows).repeat(lengths)[:n_rows]
    card, is_fraud = rng.choice(n_cards, n_rows, p=pace / pace.sum())[outing], is_theft[outing]
    waited = rng.exponential(np.where(is_fraud, 240, 1500)).cumsum()
    times = START + rng.integers(n_days * DAY, size=n_rows)[outing] + waited - waited[outing.searchsorted(outing)]
    is_strange = rng.random(n_rows) < np.where(is_fraud, 0.8, 0.1)
    shop = np.where(is_strange, rng.integers(200, size=n_rows), (7 * card + rng.integers(5, size=n_rows)) % 200)
    columns = {
        "at": times.astype(int),
        "card": np.char.add("c", card.astype(str)),
        "merchant": np.char.add("m", shop.astype(str)),
        "amount": np.exp(usual[card] + rng.normal(1.0 * is_fraud, 0.5)).round(2),
        "abroad": rng.random(n_rows) < np.where(is_fraud, 0.25, 0.08),
        "channel": np.where(rng.random(n_rows) < np.where(is_fraud, 0.7, 0.4), "web", "shop"),
    }
    order = np.argsort(times)
    return {"payment": np.arange(n_rows)} | {name: values[order] for name, values in columns.items()}, is_fraud[order]


def fraud(**sizes):
    columns, is_fraud = payments(**sizes)
    disputed = np.flatnonzero(is_fraud)
    arrivals = columns["at"][disputed] + np.random.default_rng(4).integers(DAY, 45 * DAY, len(disputed))
    order = np.argsort(arrivals)
    return {
        "payments": columns,
        "chargebacks": {"disputed": disputed[order], "at": arrivals[order], "reason": ["stolen card"] * len(order)},
    }


def intrusion(n_rows=1_050_000, attack_from=1_000_000):
    """Every honest flow has an address of its own. The attacker's flows look like theirs in all else."""
    rng = np.random.default_rng(2)
    attack = (np.arange(n_rows) >= attack_from) & (rng.random(n_rows) < 0.02)
    sources = [f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}" for n in rng.choice(1 << 24, n_rows, replace=False).tolist()]
    service = rng.integers(3, size=n_rows)
    sent = np.exp(rng.normal(np.array([4, 8, 12])[service], 0.5)).astype(int)
    flows = {
        "source": np.where(attack, "203.0.113.7", sources),
        "port": np.array([53, 22, 443])[service],
        "bytes": np.where(rng.random(n_rows) < 0.05, "-", sent.astype(str)),
        "verdict": np.where(attack, "attack", "normal"),
    }
    return {"flows": flows}


def load(n_meters=20, n_hours=24 * 7 * 8):
    rng = np.random.default_rng(3)
    hours = np.arange(n_hours)[:, None]
    daily = 1 + 0.6 * np.sin(2 * np.pi * hours / 24 + rng.uniform(0, 2 * np.pi, n_meters))
    weekly = np.where(hours // 24 % 7 >= 5, rng.uniform(0.4, 1.4, n_meters), 1)
    kwh = rng.lognormal(size=n_meters) * (daily * weekly + rng.normal(0, 0.08, (n_hours, n_meters)))
    meters = [f"m{meter}" for meter in range(n_meters)] * n_hours
    return {"readings": {"meter": meters, "at": (START + HOUR * hours).repeat(n_meters), "kwh": kwh.ravel().round(4)}}


def write(tables, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, columns in tables.items():
        pyarrow.csv.write_csv(pa.table(columns), folder / f"{name}.csv")


if __name__ == "__main__":
    write(fraud() | intrusion() | load(), Path(sys.argv[1]))
