"""Fuzz one target with atheris: python -m tests.fuzzing TARGET CORPUS_DIRECTORY [LIBFUZZER_OPTION...]"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["model_core", "service", "workers"], enable_loader_override=False):
    from tests.fuzzing.targets import TARGETS

target = TARGETS[sys.argv.pop(1)]
for index, seed in enumerate(target.make_seeds()):
    Path(sys.argv[1], f"seed-{index}").write_bytes(seed)
atheris.Setup(sys.argv, target.parse)
atheris.Fuzz()
