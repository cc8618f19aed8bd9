"""How `make test` shares the test files among its processes."""

from xdist.scheduler import LoadFileScheduling

# These come first, so that the run does not end with one of them alone.
LONGEST = ["external/", "cuda/test_without_a_gpu.py", "cpu/test_builds.py", "test_parity.py"]


class FromBothEnds(LoadFileScheduling):
    """The last files (tests/worker) compute, and the others spend half their time waiting for timeouts and servers.
    One process works backwards from the last, so that the cores have work while the rest wait."""

    def _assign_work_unit(self, node):
        if node is self.nodes[-1]:
            files = list(self.workqueue)
            longest = (file for name in LONGEST for file in files if file.startswith(f"tests/worker/engine/{name}"))
            self.workqueue.move_to_end(next(longest, files[-1]), last=False)
        super()._assign_work_unit(node)
