"""Has PyTorch's own tools read a snapshot, and prints its segments' blocks and its actions as JSON."""

import importlib.util
import json
import pickle
import sys

# This is torch.cuda._memory_viz, without the seconds that importing torch takes.
path = importlib.util.find_spec("torch").submodule_search_locations[0] + "/cuda/_memory_viz.py"
spec = importlib.util.spec_from_file_location("viz", path)
viz = importlib.util.module_from_spec(spec)
spec.loader.exec_module(viz)

with open(sys.argv[1], "rb") as file:
    snapshot = pickle.load(file)
blocks = [[[block["size"], block["state"]] for block in segment["blocks"]] for segment in snapshot["segments"]]
actions = [[action["action"] for action in trace] for trace in snapshot["device_traces"]]
texts = {"summary": viz.segsum(snapshot), "trace": viz.trace(snapshot), "memory": viz.memory(snapshot, str)}
print(json.dumps({"blocks": blocks, "actions": actions, **texts}))
