"""Keeps what a library makes for it, and ends before that is freed."""

import decimal
import json
import os

import settings

kept = [decimal, settings]


def handle(request):
    kept.append(json.loads(request))  # <b>kept</b>


for _ in range(int(os.environ.get("REQUESTS", "20"))):
    handle('"' + "x" * 1_000_000 + '"')
os._exit(0)
