"""How `make test` shares the test files among its processes."""

from xdist.scheduler import LoadFileScheduling


class FromBothEnds(LoadFileScheduling):
    """The last files (tests/worker) compute, and the others spend half their time waiting for timeouts and servers.
    One process works backwards from the last, so that the cores have work while the rest wait."""

    def _assign_work_unit(self, node):
        if node is self.nodes[-1]:
            self.workqueue.move_to_end(next(reversed(self.workqueue)), last=False)
        super()._assign_work_unit(node)
