from dataclasses import asdict

import typer

from blockdraft.commands.flags import DrafterFlag, JsonFlag, TargetFlag, print_result


def run(target: TargetFlag, drafter: DrafterFlag, as_json: JsonFlag = False) -> None:
    """Find settings of a drafter that a serving engine would silently misread. Exits 1 if there are any."""
    from blockdraft.export import diagnose

    diagnosis = diagnose(target, drafter)
    lines = [f"{engine}: {status}" for engine, status in diagnosis.engines.items()]
    lines += [f"problem: {problem}" for problem in diagnosis.problems] or ["No problems found."]
    print_result(asdict(diagnosis), "\n".join(lines), as_json)
    if diagnosis.problems:
        raise typer.Exit(1)
