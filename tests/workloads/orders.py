"""A pandas job: make a table of orders, join it with its customers, and sum it up."""

import numpy as np
import pandas as pd

ROWS = 1_500_000
random = np.random.default_rng(1)
customer = random.integers(0, 50_000, ROWS)
prices = random.random((ROWS, 3))
orders = pd.DataFrame({"customer": customer, "price": prices.sum(axis=1), "day": customer % 365})
customers = pd.DataFrame({"customer": np.arange(50_000), "region": np.arange(50_000) % 12})
joined = orders.merge(customers, on="customer")
for day in range(150):
    part = joined[joined["day"] == day]
    part.groupby("region")["price"].agg(["sum", "mean"])
print(joined.sort_values("price").groupby("region")["price"].median().sum())
