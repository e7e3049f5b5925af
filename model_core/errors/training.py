"""Errors in training, export and evaluation."""

from model_core.errors import McifError


class TrainExtraMissingError(McifError):
    """A package of the `train` extra is not installed."""

    code = "train_extra_missing"


class PretrainedUnavailableError(McifError):
    """The pretrained ImageNet weights could not be downloaded."""

    code = "pretrained_unavailable"


class InvalidDatasetError(McifError):
    """The dataset's layout, labels or images are invalid."""

    code = "invalid_dataset"


class InvalidRunError(McifError):
    """The run directory has no readable checkpoint, or was started with different options."""

    code = "invalid_run"


class UnknownPresetError(McifError):
    """No training preset has the requested name."""

    code = "unknown_preset"


class UnknownModuleError(McifError):
    """The network has no module with the requested name."""

    code = "unknown_module"


class TrainingDivergedError(McifError):
    """The training loss is not a finite number."""

    code = "training_diverged"


class ExportMismatchError(McifError):
    """The exported ONNX model and the PyTorch model give different outputs."""

    code = "export_mismatch"
