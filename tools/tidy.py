"""Runs clang-tidy on the given sources, or on all of them, with the flags of build/compile_commands.json.

Two things keep it quick. The headers that GCC precompiles are parsed once, as a clang module. And a source that has
passed is skipped until it, a header of ours that it includes, its flags or the checks change.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

ROOT = Path.cwd()
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "blockdraft-tidy"
FOLDERS = ("src", "tests", "python", "bench", "examples")
RELEASED = ROOT / "tests/release"  # its programs are built against the installed package, and never change
OWN_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).replace(str(ROOT), "").encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Command:
    """What clang needs of one GCC command."""

    defines: list[str]
    own_folders: list[str]
    library_folders: list[str]
    precompiled: str

    @staticmethod
    def parse(command: str) -> "Command":
        words = shlex.split(command)
        pairs = list(zip(words, [*words[1:], ""], strict=True))
        return Command(
            defines=[word for word in words if word.startswith("-D")],
            own_folders=[word[2:] for word in words if word.startswith("-I")],
            library_folders=[value for word, value in pairs if word == "-isystem"],
            precompiled="".join(Path(value).read_text() for word, value in pairs if value.endswith("cmake_pch.hxx")),
        )

    def flags(self) -> list[str]:
        folders = [f"-I{each}" for each in self.own_folders] + [f"-isystem{each}" for each in self.library_folders]
        return ["-xc++", "-std=c++20", *self.defines, *folders]

    def module_flags(self) -> list[str]:
        if not self.precompiled:
            return []
        # A module holds the full paths of its headers, so each environment needs its own.
        folder = CACHE / "modules" / digest(self.precompiled, hashlib.sha256(sys.prefix.encode()).hexdigest())
        if not folder.exists():
            folder.mkdir(parents=True)
            (folder / "libraries.h").write_text(self.precompiled)
            (folder / "libraries.map").write_text('module libraries [system] { header "libraries.h" export * }')
        ours = [define[2:].partition("=")[0] for define in self.defines if define != "-DNDEBUG"]
        return [
            "-fmodules",
            "-fno-implicit-module-maps",
            f"-fmodule-map-file={folder}/libraries.map",
            f"-fmodules-cache-path={folder}",
            *(f"-fmodules-ignore-macro={name}" for name in ours),
            f"-include{folder}/libraries.h",
        ]

    def inputs(self, source: Path) -> list[Path]:
        """The source, and every header of ours that it reaches."""
        reached = [source]
        for path in reached:
            for name in OWN_INCLUDE.findall(path.read_text()):
                candidates = (Path(folder, name).resolve() for folder in (path.parent, *self.own_folders))
                header = next(filter(Path.is_file, candidates), None)
                if header and header not in reached:
                    reached.append(header)
        return reached


def command_for(source: Path, commands: dict[Path, str]) -> Command:
    """A source that the build leaves out borrows its nearest neighbour's. Kernels get the emulator's."""

    def nearness(other: Path) -> tuple[int, bool, bool]:
        return len(os.path.commonpath([source, other])), other.suffix == source.suffix, "cmake_pch" in commands[other]

    return Command.parse(commands[max(commands, key=nearness)])


def passes(source: Path, flags: list[str], stamp: Path) -> bool:
    result = subprocess.run(["clang-tidy", "--quiet", source, "--", *flags], capture_output=True, text=True)
    if result.returncode:
        print(result.stdout or result.stderr, end="", flush=True)
    else:
        stamp.touch()
    return result.returncode == 0


def main() -> None:
    commands = {
        Path(entry["file"]): entry["command"]
        for entry in json.loads((ROOT / "build/compile_commands.json").read_text())
        if "nvcc" not in entry["command"].split()[0] and Path(entry["file"]).suffix in (".cpp", ".cu")
    }
    suffixes = {path.suffix for path in commands}
    sources = [Path(name).resolve() for name in sys.argv[1:]]
    sources = sources or [path for folder in FOLDERS for path in sorted((ROOT / folder).rglob("*"))]
    sources = [path for path in sources if path.suffix in suffixes and not path.is_relative_to(RELEASED)]
    checks = digest((ROOT / ".clang-tidy").read_text(), version("clang-tidy"), version("torch"))

    (CACHE / "passed").mkdir(parents=True, exist_ok=True)
    jobs = []
    for source in sources:
        command = command_for(source, commands)
        texts = [path.read_text() for path in command.inputs(source)]
        stamp = CACHE / "passed" / digest(checks, str(source), *command.defines, command.precompiled, *texts)
        if not stamp.exists():
            jobs.append((source, command.flags() + command.module_flags(), stamp))
    print(f"clang-tidy: checking {len(jobs)} of {len(sources)} sources", flush=True)
    with ThreadPoolExecutor(int(os.environ.get("JOBS", os.cpu_count()))) as pool:
        sys.exit(not all(list(pool.map(lambda job: passes(*job), jobs))))


if __name__ == "__main__":
    main()
