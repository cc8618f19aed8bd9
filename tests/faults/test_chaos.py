from bench.chaos.faults import FAULTS
from bench.chaos.run import Plan, run_chaos


async def test_under_one_round_of_every_fault_each_reply_equals_its_twin_and_nothing_is_left(tmp_path):
    verdict = await run_chaos(tmp_path, Plan(seed=1, min_streams=200, num_faults=len(FAULTS), open_streams=12))
    assert verdict.problems == []
    assert {name for name, pauses in verdict.pauses().items() if pauses} == set(FAULTS)
    reasons = {reason for client in verdict.clients for reason in client.outcome[1].values()}
    assert reasons == {"stop", "length", "tool_calls"}
