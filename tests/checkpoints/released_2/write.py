"""Write the archive with the release's code, on torch 2.13, as ../released_1/write.py describes:

release=$(mktemp -d)
git archive 06bb6c1 | tar -x -C "$release"
cp -r --parents tests/checkpoints/released_[12] tests/support "$release"
python=$PWD/.venv/bin/python archive=$PWD/tests/checkpoints/released_2/saved.tar.xz
(cd "$release" && PYTHONPATH=$PWD "$python" -m tests.checkpoints.released_2.write "$archive")
"""

import sys
from pathlib import Path

from tests.checkpoints.released_1.program import on
from tests.checkpoints.released_1.write import main, put
from tests.checkpoints.released_2 import program


def write_runs():
    for name in program.RUNS:
        case, run = f"runs/{name}", program.Run.of(name)
        run.start(name)
        put(case, "whole.pkl", tuple(run))
        put(case, "state_dicts.pt", [part.state_dict() for part in run])
        put(case, "expected.pt", run.finish())


def write_jobs():
    for name in program.JOBS:
        # The release's manual says to leave flattening off with `accumulate`.
        flattens = not name.startswith("functional") and "window" not in name
        for form in ("nested", "flat") if flattens else ("nested",):
            for world in (1, 2):
                case = f"jobs/{name}.{form}.{world}"
                put(case, "expected.pt", on(world, program.save_job, name, form == "flat", case))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), write_runs, write_jobs)
