"""One of two Python workers, placed by the variables of `env://`.

The one with the argument "calls" opens the link, and prints which it is.
"""

import os
import sys
import threading
import time

RANK = int(os.environ["RANK"])
if RANK > 0:
    # It takes seconds to import, and changes only how rank 0 hosts the store.
    sys.modules["torch"] = None

import tensor_rpc as rpc  # noqa: E402

called = threading.Event()


def call_back(data):
    back = rpc.rpc_sync(1 - RANK, bytes, (data,), timeout=30)
    called.set()
    return back


rpc.init_rpc(f"w{RANK}", rank=RANK, world_size=2)
if "calls" in sys.argv:
    data = os.urandom(256)
    assert rpc.rpc_sync(1 - RANK, call_back, (data,), timeout=30) == data
    try:
        rpc.rpc_sync(1 - RANK, time.sleep, (1,), timeout=0.1)
    except rpc.CallTimeoutError:
        print(rpc._get_current_rpc_agent().get_link(1 - RANK))
else:
    # Shutting down would open a link from this side.
    assert called.wait(60)
rpc.shutdown()
