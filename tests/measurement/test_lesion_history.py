"""Any sequence of reviews, against a model that stores each lesion's last voxels and kind."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from pycocotools import mask as coco_mask

from model_core.errors import McifError
from model_core.measurement.corrections import build_rejection_corrections
from model_core.measurement.lesion_history import LesionHistory
from model_core.measurement.requests import Corrections, ReviewRequest
from model_core.result import Lesion, MaskSlice, Result

VOXEL_COUNT = 8
ORIGINAL_VOXELS = {"1.1": {0, 1}, "1.2": {4}}
UIDS = [*ORIGINAL_VOXELS, "2.1", "2.2"]
EDITS = st.fixed_dictionaries(
    {},
    optional={
        "voxels": st.sets(st.integers(0, VOXEL_COUNT - 1), min_size=1, max_size=2),
        "kind": st.sampled_from([None, "tumour", "node"]),
    },
)


def encode_voxels(voxels):
    plane = np.isin(np.arange(VOXEL_COUNT), list(voxels)).astype(np.uint8)[:, None]
    counts = coco_mask.encode(np.asfortranarray(plane))["counts"].decode()
    return [MaskSlice(slice_index=0, mask={"size": plane.shape, "counts": counts})]


def make_first_result(voxels_by_uid):
    lesions = [Lesion.model_construct(tracking_uid=uid, slices=encode_voxels(v)) for uid, v in voxels_by_uid.items()]
    return Result.model_construct(lesions=lesions, candidates=[])


class ReviewMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.first_result = make_first_result(ORIGINAL_VOXELS)
        self.revisions = [build_rejection_corrections(self.first_result, [])]
        self.states = {uid: {"voxels": voxels, "kind": None} for uid, voxels in ORIGINAL_VOXELS.items()}
        self.accepted = set(ORIGINAL_VOXELS)

    @rule(edits=st.dictionaries(st.sampled_from(UIDS), st.tuples(EDITS, st.booleans())))
    def save_lesions(self, edits):
        states, accepted, request = dict(self.states), set(), {"lesions": [], "rejected_lesions": []}
        for uid, (edit, is_accepted) in edits.items():
            if uid in states or "voxels" in edit:
                states[uid] = states.get(uid, {"kind": None}) | edit
                fields = {"slices": encode_voxels(edit["voxels"])} if "voxels" in edit else {}
                fields |= {"kind": edit["kind"]} if "kind" in edit else {}
                request["lesions" if is_accepted else "rejected_lesions"].append({"tracking_uid": uid} | fields)
                accepted |= {uid} if is_accepted else set()
        self.save_review(request, states, accepted)

    @rule(rejected=st.sets(st.sampled_from(UIDS)))
    def save_rejections(self, rejected):
        rejected &= self.states.keys()
        self.save_review({"rejected": list(rejected)}, self.states, {*ORIGINAL_VOXELS, *self.accepted} - rejected)

    def save_review(self, request, states, accepted):
        history, review = LesionHistory(self.first_result, self.revisions), ReviewRequest(**request)
        voxels = [voxel for uid in accepted for voxel in states[uid]["voxels"]]
        if len(set(voxels)) < len(voxels):
            with pytest.raises(McifError, match=r"invalid_outline.*overlap"):
                history.apply_review(review)
            return
        corrections = history.apply_review(review)
        changes, known = history.compare(corrections), accepted & self.states.keys()
        assert (set(changes.added), set(changes.restored)) == (accepted - known, known - self.accepted)
        assert set(changes.rejected) == self.accepted - accepted
        for uids, name in ((changes.edited, "voxels"), (changes.relabelled, "kind")):
            assert set(uids) == {uid for uid in known if states[uid][name] != self.states[uid][name]}
        self.revisions.append(Corrections.model_validate_json(corrections.model_dump_json()))
        self.states, self.accepted = states, accepted

    @invariant()
    def check_every_lesion_has_its_last_state(self):
        accepted, rejected = (
            self.revisions[-1].lesions,
            LesionHistory(self.first_result, self.revisions).list_rejected(),
        )
        assert {lesion.tracking_uid for lesion in accepted} == self.accepted
        assert {
            lesion.tracking_uid: (lesion.slices or encode_voxels(ORIGINAL_VOXELS[lesion.tracking_uid]), lesion.kind)
            for lesion in accepted + rejected
        } == {uid: (encode_voxels(state["voxels"]), state["kind"]) for uid, state in self.states.items()}


TestReviews = ReviewMachine.TestCase
TestReviews.settings = settings(stateful_step_count=10)


@pytest.mark.parametrize(
    ("fields", "expected_names", "expected_count"),
    [
        ({}, ["bowel"], 0),
        ({"focus_labels": []}, [], 1),
        ({"focus_labels": [{"suv_max_mm": (1, 2, 3), "physiological": None}]}, [None], 1),
    ],
)
def test_focus_labels_are_kept_unless_a_review_replaces_them(fields, expected_names, expected_count):
    predecessor = Corrections(lesions=[], focus_labels=[{"suv_max_mm": (1, 2, 3), "physiological": "bowel"}])
    history = LesionHistory(make_first_result({}), [predecessor])
    corrections = history.apply_review(ReviewRequest(rejected=[], **fields))
    assert [label.physiological for label in corrections.focus_labels] == expected_names
    assert history.compare(corrections).relabelled_focus_count == expected_count


def test_structures_that_overlap_in_revision_1_can_be_edited():
    first_result = make_first_result({"1.1": {0, 1}, "1.2": {1, 2}})
    history = LesionHistory(first_result, [build_rejection_corrections(first_result, [])])
    lesions = [{"tracking_uid": "1.1", "slices": encode_voxels({1, 5})}, {"tracking_uid": "1.2"}]
    assert history.compare(history.apply_review(ReviewRequest(lesions=lesions))).edited == ["1.1"]


@pytest.mark.parametrize(("liver_mm", "expected"), [((1.2346, 2, 3), False), ((1.3, 2, 3), True), (None, True)])
def test_liver_position_that_a_result_rounded_is_not_a_change(liver_mm, expected):
    history = LesionHistory(make_first_result({}), [Corrections(lesions=[], liver_mm=(1.23456789, 2, 3))])
    assert history.compare(history.apply_review(ReviewRequest(lesions=[], liver_mm=liver_mm))).liver_moved == expected
