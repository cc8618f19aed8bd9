import os

# Tests run side by side, and torch's idle threads would spin on the cores that the others need.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
