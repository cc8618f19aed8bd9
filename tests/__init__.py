import gc
import os
from pathlib import Path

# Tests run side by side, and torch's idle threads would spin on the cores that the others need.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
# At the default, a process that imports torch walks the same objects over and over.
gc.set_threshold(50_000)
# Triton reads this once, when it is imported, which torch may do at any time.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")
