"""Errors in comparisons and batches."""

from model_core.errors import McifError


class InvalidResultError(McifError):
    """A stored result is missing, incomplete or damaged."""

    code = "invalid_result"


class DifferentPatientsError(McifError):
    """Two studies are not identified as the same patient's."""

    code = "different_patients"


class StudyCrashedError(McifError):
    """The analysis of one study in a batch crashed, hung or ran out of memory."""

    code = "study_crashed"
