"""Keeps three million small blocks alive to the end."""

index = {}
for number in range(600_000):
    index[f"key-{number}"] = [number + 1000, str(number)]
print(len(index))
