"""Prints, as JSON, the heap that each line holds at the peak of a memray capture, apart from imports."""

import json
import sys
from collections import Counter

from memray import AllocatorType, FileReader

held = Counter()
for record in FileReader(sys.argv[1]).get_high_watermark_allocation_records():
    if record.allocator == AllocatorType.MMAP or any("importlib" in file for _, file, _ in record.stack_trace()):
        continue
    for _, file, line in record.stack_trace(1):
        held[f"{file}:{line}"] += record.size
print(json.dumps(held))
