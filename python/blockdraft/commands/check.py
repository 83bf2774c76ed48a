from dataclasses import asdict

import typer

from blockdraft.commands.flags import DrafterFlag, JsonFlag, TargetFlag, print_result
from blockdraft.settings import DataSettings


def run(target: TargetFlag, drafter: DrafterFlag, data: DataSettings, as_json: JsonFlag = False) -> None:
    """Find settings of a drafter that a serving engine would silently misread. Exits 1 if there are any.

    With --data, it also looks for the mask token there.
    """
    from blockdraft.export import diagnose

    diagnosis = diagnose(target, drafter, data)
    lines = [f"{engine}: {status}" for engine, status in diagnosis.engines.items()]
    lines += [f"It needs {engine} {needs}." for engine, needs in diagnosis.oldest_releases.items()]
    lines += [f"note: {note}" for note in diagnosis.notes]
    lines += [f"problem: {problem}" for problem in diagnosis.problems] or ["No problems found."]
    print_result(asdict(diagnosis), "\n".join(lines), as_json)
    if diagnosis.problems:
        raise typer.Exit(1)
