from dap_serve.review.queue import IMAGES, Retention, ReviewQueue
from dap_serve.schemas.review import FeedbackRequest
from dap_serve.storage.store import open_store
from helpers.samples import add_capture


def test_replicas_share_one_review_queue(prefix):
    first, second = (ReviewQueue(open_store(prefix)) for _ in range(2))
    labelled, discarded, evicted, newest = (add_capture(queue) for queue in (first, second, first, second))
    first.apply_feedback(FeedbackRequest(ids=[labelled.id, discarded.id], label="old"))
    second.apply_feedback(FeedbackRequest(ids=[labelled.id], label="new"))
    second.apply_feedback(FeedbackRequest(ids=[discarded.id], discard=True))
    assert list(first.read_state().captures) == [labelled.id, evicted.id, newest.id]
    first.evict(Retention(max_count=1, max_bytes=10**6, max_age_seconds=3600))
    state = second.read_state()
    assert (list(state.captures), state.labels) == ([labelled.id, newest.id], {labelled.image: "new"})
    assert set(second.store.list_names(IMAGES)) == {f"{capture.image}.jpg" for capture in (labelled, newest)}
