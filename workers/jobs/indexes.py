"""Redis keys of the job indexes: sorted sets of job ids, whose entries are derived from the job records."""

from workers.jobs.record import Job, Status, hash_strings

WAITING, LEASED, RECEIVING, POSTPONED = (f"mcif:due:{name}" for name in ("waiting", "leases", "quiet", "postponed"))
EXPIRY = "mcif:due:expiry"
UNDELIVERED = "mcif:undelivered"
UNEXPORTED = "mcif:unexported"


def get_delivery_index(destination: str) -> str:
    return f"mcif:due:delivery:{destination}"


def get_listing_index(owner: str | None, status: Status | None) -> str:
    return f"mcif:list:{owner or '*'}:{status or '*'}"


def get_study_index(study_uid: str) -> str:
    return f"mcif:study:{hash_strings(study_uid)}"


def get_push_index(owner: str, study_uid: str) -> str:
    """Return the key of the index of the jobs that `owner` created by pushing this study."""
    return f"mcif:pushes:{hash_strings(owner, study_uid)}"


def get_idempotency_index(key: str) -> str:
    return f"mcif:idempotency:{key}"


def compute_scores(job: Job | None) -> dict[str, float]:
    """Return index key -> score for each index that contains `job`. Redis sorts equal scores by id, and so by age."""
    if job is None:
        return {}
    scores = {get_listing_index(owner, status): 0.0 for owner in (None, job.owner) for status in (None, job.status)}
    if job.study_instance_uid:
        scores[get_study_index(job.study_instance_uid)] = 0
    if job.study_instance_uid and job.push:
        scores[get_push_index(job.owner, job.study_instance_uid)] = 0
    if job.idempotency_key and job.status != "cancelled":
        scores[get_idempotency_index(job.idempotency_key)] = 0
    memberships = {LEASED: job.lease, RECEIVING: job.push == "receiving", POSTPONED: job.waiting_for}
    memberships[UNEXPORTED] = job.has_unexported_review
    scores |= {index: 0 for index, is_member in memberships.items() if is_member}
    if job.awaits_worker:
        scores[WAITING] = (job.revisions[-1].created_at if job.revisions else job.created_at).timestamp()
    if job.finished_at and job.is_undelivered:
        scores[UNDELIVERED] = job.finished_at.timestamp()
    if job.expires_at and job.can_expire:
        scores[EXPIRY] = job.expires_at.timestamp()
    for name in {delivery.destination for delivery in job.deliveries}:
        if delivery := job.get_sendable_delivery(name):
            retry_at = delivery.next_attempt_at if delivery.attempts else None
            scores[get_delivery_index(name)] = retry_at.timestamp() if retry_at else 0
    return scores | {get_delivery_index(name): 0 for name in job.turns}
