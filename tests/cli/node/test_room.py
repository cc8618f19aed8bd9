"""How a node divides a GPU. No GPU is involved: these are its sums."""

from cli.assignment import Assignment
from cli.node.deployment import Deployment, Slot
from cli.node.memory import GIB, Memory
from cli.node.room import Room
from cli.supervisor import Child
from shared.models.definitions import Definition
from shared.models.spec import ModelSpec
from shared.settings import NodeSettings


class Machine:
    def __init__(self, **settings):
        self.models = {}
        self.room = Room(NodeSettings(**settings), Memory(72 * GIB, 80 * GIB), self.models.values())

    def define(self, name, replicas=0):
        self.models[name] = Deployment(name, "node")
        self.models[name].follow(Definition.of(ModelSpec(name=name, source="a/b", replicas=replicas)))

    def start(self, name, role, need):
        model, size = self.models[name], self.room.size(need * GIB)
        assert self.room.fits(model, role, need * GIB)
        assignment = Assignment.of(model.definition.spec, {}, size.hints)
        model.slots.append(Slot(Child(name, []), assignment, "", role, need * GIB, size.grant))
        return assignment.settings.gpu_memory_utilization


def test_a_model_that_is_alone_has_the_whole_gpu_and_gives_half_back_when_another_is_added():
    machine = Machine()
    machine.define("a", replicas=1)
    assert machine.start("a", "replica", 10) == 0.9
    machine.define("b")
    assert not machine.room.fits(machine.models["b"], "demand", 10 * GIB)
    assert machine.room.make(machine.models["b"], 10 * GIB)
    assert machine.models["a"].next_to_replace().is_too_large
    machine.models["a"].slots.clear()
    assert [machine.start("a", "replica", 10), machine.start("b", "demand", 10)] == [0.45, 0.45]


def test_of_many_models_small_ones_share_and_a_large_one_takes_the_place_of_the_least_recently_used():
    machine = Machine()
    for name in "abcdefgh":
        machine.define(name)
    assert [machine.start(name, "demand", 8) for name in "abcd"] == [0.225] * 4
    for name, used_at in zip("abcd", (4, 1, 3, 2), strict=True):
        machine.models[name].used_at = used_at
    while not machine.room.fits(machine.models["e"], "demand", 30 * GIB):
        assert machine.room.make(machine.models["e"], 30 * GIB)
    assert machine.start("e", "demand", 30) == 0.45
    assert [name for name, model in machine.models.items() if model.wanted] == ["a", "c", "e"]


def test_nothing_is_stopped_for_a_model_that_could_never_fit_beside_the_replicas():
    machine = Machine()
    machine.define("a", replicas=1), machine.define("b"), machine.define("c")
    machine.start("a", "replica", 40), machine.start("b", "demand", 4)
    assert not machine.room.make(machine.models["c"], 40 * GIB)
    assert machine.models["b"].wanted


def test_max_models_counts_models_whatever_their_size():
    machine = Machine(max_models=2)
    for name in "abc":
        machine.define(name)
    assert [machine.start(name, "demand", 1) for name in "ab"] == [0.45, 0.45]
    assert not machine.room.fits(machine.models["c"], "demand", GIB)
