"""A module of the user's that allocates as it is imported."""

TABLE = bytearray(5_000_000)
