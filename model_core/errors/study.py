"""Errors in the input: a DICOM study, a NIfTI file or a mask file."""

from model_core.errors import McifError


class NoDicomError(McifError):
    """The input contains no DICOM instance."""

    code = "no_dicom"


class InvalidZipError(McifError):
    """An archive is truncated, damaged or encrypted, or uses an unsupported compression method."""

    code = "invalid_zip"


class DamagedFileError(McifError):
    """The header or the pixel data of a DICOM file is truncated or damaged."""

    code = "damaged_file"


class MissingSlicesError(McifError):
    """A series has a gap between its slices."""

    code = "missing_slices"


class SeveralPatientsError(McifError):
    """The files belong to more than one patient."""

    code = "several_patients"


class SeveralStudiesError(McifError):
    """The files belong to more than one study."""

    code = "several_studies"


class InputTooLargeError(McifError):
    """The input or the request body exceeds a size or count limit."""

    code = "input_too_large"


class UnsupportedTransferSyntaxError(McifError):
    """MCIF has no decoder for the transfer syntax of the images."""

    code = "unsupported_transfer_syntax"


class LossyImageError(McifError):
    """The PET has had lossy compression, or the CT has too few bits per pixel to store HU."""

    code = "lossy_image"


class NoCtError(McifError):
    """The study has no CT series."""

    code = "no_ct"


class NoMrError(McifError):
    """The model requires MR, and the study has no MR series."""

    code = "no_mr"


class NoUsableSeriesError(McifError):
    """No series of the required modality is an axial volume that the model accepts."""

    code = "no_usable_series"


class SeriesNotFoundError(McifError):
    """The requested Series Instance UID is not in the study."""

    code = "series_not_found"


class DuplicatePositionError(McifError):
    """A series has different images at the same slice position."""

    code = "duplicate_position"


class PetNotStaticError(McifError):
    """The PET has several time frames or gates."""

    code = "pet_not_static"


class PetNotCorrectedError(McifError):
    """The PET is not attenuation-corrected."""

    code = "pet_not_corrected"


class PetNotQuantitativeError(McifError):
    """The PET's units cannot be converted to SUV."""

    code = "pet_not_quantitative"


class SuvNotComputableError(McifError):
    """An attribute that SUV requires, such as the weight, the dose or a time, is missing or invalid."""

    code = "suv_not_computable"


class UnsupportedTracerError(McifError):
    """The model was not trained for the PET's tracer."""

    code = "unsupported_tracer"


class FramesOfReferenceDifferError(McifError):
    """The PET and the CT do not share a frame of reference, and their images do not match."""

    code = "frames_of_reference_differ"


class NoOverlapError(McifError):
    """The PET does not overlap the CT or the lungs."""

    code = "no_overlap"


class NoLungsError(McifError):
    """No lungs were found on the CT."""

    code = "no_lungs"


class InvalidNiftiError(McifError):
    """A NIfTI or NRRD image is unreadable, is not 3D, has non-finite values, or has no valid orientation or spacing."""

    code = "invalid_nifti"


class WrongUnitsError(McifError):
    """The CT's values are not in HU, or the values of a NIfTI PET are not in SUVbw."""

    code = "wrong_units"


class InvalidMaskError(McifError):
    """A mask file is unreadable, was drawn on other images, lies outside the body or has over 1,000 parts."""

    code = "invalid_mask"


class StructureNotFoundError(McifError):
    """No structure in the mask file matches the requested name."""

    code = "structure_not_found"


class ImplausibleSuvError(McifError):
    """The computed SUVs are outside the physiological range."""

    code = "implausible_suv"
