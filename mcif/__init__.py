"""Detect and measure lung tumours on PET/CT. For research use.

import mcif

analysis = mcif.analyse("study.zip")
print(analysis.result.lesions[0].suv_max)
analysis.save("results")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from model_core import __version__
from model_core.errors import McifError as Error

__all__ = [
    "Analysis",
    "Change",
    "Client",
    "Error",
    "Lesion",
    "RemoteAnalysis",
    "Result",
    "__version__",
    "analyse",
    "compare",
    "measure",
]

if TYPE_CHECKING:
    from mcif.analysis import Analysis, analyse, measure
    from mcif.client import Client, RemoteAnalysis
    from mcif.comparison import Change, compare
    from model_core.result import Lesion, Result
else:
    # Names are imported on first use (PEP 562), so that the client does not load ONNX Runtime or SciPy.
    _MODULE_BY_NAME = {
        "Analysis": "mcif.analysis",
        "analyse": "mcif.analysis",
        "measure": "mcif.analysis",
        "Client": "mcif.client",
        "RemoteAnalysis": "mcif.client",
        "Change": "mcif.comparison",
        "compare": "mcif.comparison",
        "Lesion": "model_core.result",
        "Result": "model_core.result",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
