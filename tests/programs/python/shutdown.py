"""Daemon threads allocate while the interpreter shuts down, and one has left its frames behind."""

import ctypes
import os
import threading
import time

bridge = ctypes.CDLL("./libbridge.so")


def descend(depth, work):
    return list(map(descend, [depth - 1], [work])) if depth else work()


def in_python():
    while True:
        bytearray(2000)


leaver = threading.Thread(target=descend, args=[5, bridge.leave], daemon=True)
leaver.start()
while os.path.exists(f"/proc/self/task/{leaver.native_id}"):
    time.sleep(0.001)
for work in bridge.churn, bridge.churn, in_python:
    threading.Thread(target=descend, args=[10, work], daemon=True).start()
time.sleep(0.02)
print("ok")
