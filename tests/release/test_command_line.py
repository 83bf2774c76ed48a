"""Every command, flag and JSON key of a release still exists. There may be more of each."""

import pytest
from release_probes import RECORDED, describe_flags, describe_output, read, recorded_entries


@pytest.fixture(scope="module")
def current_flags():
    return describe_flags()


def _looser(traits):
    """A flag may come to repeat, or cease to be required."""
    optional = traits.removesuffix(", required")
    return traits, optional, f"{optional}, repeats{traits.removeprefix(optional)}"


@pytest.mark.parametrize(("release", "command"), recorded_entries("flags.json"))
def test_each_flag_takes_what_it_took(release, command, current_flags):
    then, now = read(RECORDED / release / "flags.json")[command], current_flags[command]
    changed = {flag: (traits, now.get(flag)) for flag, traits in then.items() if now.get(flag) not in _looser(traits)}
    assert not changed
    assert not [flag for flag, traits in now.items() if traits.endswith("required") and flag not in then]


@pytest.mark.parametrize(("release", "command"), recorded_entries("outputs.json"), ids=lambda text: text.split()[0])
def test_each_key_is_still_printed_and_written(recorded, command):
    then = read(recorded / "outputs.json")[command]
    now = describe_output(command, [source for source in then if source != "printed"])
    lost = [f"{source} {entry}" for source, entries in then.items() for entry in entries if entry not in now[source]]
    assert not lost, "\n".join([command, *lost])
