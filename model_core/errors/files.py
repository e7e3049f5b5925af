"""Errors in paths, output directories and measurement requests."""

from model_core.errors import McifError


class PathNotFoundError(McifError):
    """An input path does not exist."""

    code = "path_not_found"


class FileError(McifError):
    """The operating system could not read or write a file."""

    code = "file_error"


class OutputExistsError(McifError):
    """The output would replace a reader's result or a file that MCIF did not write, or the directory is in use."""

    code = "output_exists"


class InvalidRuleError(McifError):
    """The threshold rule cannot be parsed."""

    code = "invalid_rule"


class NothingToSegmentError(McifError):
    """The threshold rule gives no segmentation at the seed point."""

    code = "nothing_to_outline"


class InvalidMaskEncodingError(McifError):
    """A run-length mask is malformed, too large or off the CT grid, or a review contradicts itself."""

    code = "invalid_outline"


class InvalidReferenceError(McifError):
    """The liver reference sphere is not entirely inside the PET, or is not in normal liver."""

    code = "invalid_reference"
