"""Negotiate the presentation contexts of an association."""

import re

from pydicom.uid import UID, ImplicitVRLittleEndian

from model_core.dicom.parsing.instances import MODALITY_BY_SOP_CLASS
from model_core.dicom.parsing.transfer_syntaxes import EXACT_SYNTAXES, OPTIONALLY_LOSSY_SYNTAXES
from workers.delivery.dimse.associate_pdu import (
    ACCEPTED,
    CLASS_NOT_SUPPORTED,
    SYNTAX_NOT_SUPPORTED,
    VERIFICATION,
    AssociatePdu,
    PresentationContext,
)

LOSSLESS, POSSIBLY_LOSSY, UNSUPPORTED = range(3)
MAX_UID_LENGTH = 64


def build_acceptance(proposal: AssociatePdu) -> AssociatePdu:
    lossless_sop_classes = {
        context.sop_class for context in proposal.contexts if LOSSLESS in map(_rank_syntax, context.transfer_syntaxes)
    } & MODALITY_BY_SOP_CLASS.keys()
    contexts = [_negotiate_context(context, context.sop_class in lossless_sop_classes) for context in proposal.contexts]
    return AssociatePdu(proposal.called_ae_title, proposal.calling_ae_title, contexts)


def _negotiate_context(context: PresentationContext, has_lossless_alternative: bool) -> PresentationContext:
    """Accept every storage SOP class, because rejecting one can stop the sender from transferring the study.

    Transfer syntaxes of equal rank keep the proposed order. The first is usually the one that needs no transcoding.
    """
    syntaxes = [syntax for syntax in context.transfer_syntaxes if len(syntax) <= MAX_UID_LENGTH]
    syntax, result = min(syntaxes, key=_rank_syntax, default=ImplicitVRLittleEndian), ACCEPTED
    if not _is_supported_class(context.sop_class):
        result = CLASS_NOT_SUPPORTED
    # A sender that proposes one context per syntax transcodes only if its images' own syntax is rejected.
    elif not syntaxes or (_rank_syntax(syntax) == UNSUPPORTED and has_lossless_alternative):
        result = SYNTAX_NOT_SUPPORTED
    return PresentationContext(context.id, "", [syntax], result)


def _is_supported_class(sop_class: str) -> bool:
    """Return whether `sop_class` is Verification, a storage class, or unknown, as a private storage class is."""
    uid = UID(sop_class)
    return bool(uid) and (uid == VERIFICATION or not uid.type or bool(re.search("Storage(?! Commitment)", uid.name)))


def _rank_syntax(syntax: str) -> int:
    return (
        LOSSLESS if syntax in EXACT_SYNTAXES else POSSIBLY_LOSSY if syntax in OPTIONALLY_LOSSY_SYNTAXES else UNSUPPORTED
    )
