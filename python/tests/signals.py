"""Python's own handling of signals, after the library has been loaded and called. It ends with a segfault."""

import ctypes
import faulthandler
import os
import resource
import signal
import sys
import threading
import time

import drover


def interrupted(call):
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        call()
    except KeyboardInterrupt:
        return True


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.argv[1] == "before":
    faulthandler.enable()
else:
    os.environ.update(RANK="1", WORLD_SIZE="2")  # Rank 0 never comes.
    assert interrupted(lambda: drover.init("out", "cpu"))
    print("the meeting was interrupted", flush=True)
    faulthandler.enable()
    ctypes.string_at(0)

job = drover.init(device="cpu")
assert interrupted(lambda: time.sleep(100))
assert interrupted(lambda: [job.barrier() for _ in iter(int, 1)])
reader, writer = os.pipe()
os.close(reader)
try:
    os.write(writer, b"x")
except BrokenPipeError:
    print("the job was interrupted", flush=True)
ctypes.string_at(0)
