"""`python -m bench.chaos`"""

import argparse
import asyncio
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from bench.chaos.faults import FAULTS
from bench.chaos.media import MEDIA_FAULTS, run_media
from bench.chaos.run import Plan, run_chaos
from bench.load import percentile
from bench.report import print_hardware, print_table


def main() -> None:
    parser = argparse.ArgumentParser(description="Streams under faults, each compared with its undisturbed twin.")
    parser.add_argument("--seed", type=int, default=0, help="decides the requests, the faults and their victims")
    parser.add_argument("--streams", type=int, default=2000, help="at least this many")
    parser.add_argument("--faults", type=int, default=7 * len(FAULTS))
    parser.add_argument("--open", type=int, default=24, help="streams at a time")
    parser.add_argument("--hard", action="store_true", help="a mixed fleet, default timeouts, and two faults at once")
    parser.add_argument("--text-only", action="store_true", help="leave out transcription, speech and images")
    arguments = parser.parse_args()
    print_hardware()
    folder = Path(tempfile.mkdtemp(prefix="baton-chaos-"))
    verdict = asyncio.run(
        run_chaos(folder, Plan(arguments.seed, arguments.streams, arguments.faults, arguments.open, arguments.hard))
    )

    if not arguments.text_only:
        (media := folder / "media").mkdir()
        verdict.problems += run_media(media)

    strikes, pauses = Counter(name for name, *_ in verdict.strikes), verdict.pauses()
    rows = (
        [name, str(strikes[name]), str(len(pauses[name])), *(f"{percentile(pauses[name], p):.2f}" for p in (0.5, 0.99))]
        for name in FAULTS
    )
    print_table(["Fault", "Times", "Streams hit", "Pause p50, s", "Pause p99, s"], rows)
    refusals = sum(client.refusals for client in verdict.clients)
    print(
        f"\n{len(verdict.clients)} streams, {strikes.total()} faults, {refusals} requests refused with 503 and retried."
    )
    for code, number in verdict.allowed_errors.items():
        print(f"{number} ended with {code}, after faults that allow it.")
    if verdict.problems:
        sys.exit("\n".join([*verdict.problems, f"{len(verdict.problems)} problems. The logs are in {folder}."]))
    print("Every other reply was" if verdict.allowed_errors else "Every reply was", "whole and equal to its twin.")
    if not arguments.text_only:
        print(f"So were a transcription, a speech and a picture, under each of {len(MEDIA_FAULTS)} faults.")
    print("No job, slot, page or key was left.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
