"""The page in Chromium. A request to another host, or an error in a script, fails the test."""

import re
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from dap_serve import Stack
from dap_service.jobs.repository import JobRepository
from helpers.processes import CHROMIUM, TOKEN, run_service
from helpers.samples import create_labelled_directory, create_zip, modify_checkpoint

MARKUP = '<img src=x onerror="alert(1)">'
READ_TOKEN = "read-token-for-tests"
DISPATCH_FILE_EVENT = """([selector, type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "image.png"));
    const event = type === "drop"
        ? new DragEvent(type, { dataTransfer: data, bubbles: true })
        : new ClipboardEvent(type, { clipboardData: data, bubbles: true });
    document.querySelector(selector).dispatchEvent(event);
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser, service):
    """Return a function that opens a view in a new browser profile. Every write must name `expect`."""
    pages, errors = [], []

    def open_view(view, token=TOKEN, url=service.url, is_polling=True):
        def check_request(request):
            parts = urlsplit(request.url)
            is_exempt = re.search(r"classify|inspect|feedback|dry_run", request.url) or (
                request.method == "DELETE" and parts.path.startswith("/v1/jobs/")
            )
            if not (url in request.url or parts.scheme == "data"):
                errors.append(f"foreign request: {request.url}")
            if request.method != "GET" and not is_exempt and "expect" not in parse_qs(parts.query):
                errors.append(f"write without expect: {request.url}")

        page = browser.new_page(base_url=url)
        pages.append(page)
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if dialog.type == "beforeunload" else errors.append(dialog),
        )
        page.on("request", check_request)
        if token:
            page.add_init_script(f"sessionStorage.writeToken = {token!r}")
        if not is_polling:  # as in a background tab
            page.add_init_script("Object.defineProperty(document, 'hidden', { value: true })")
        page.goto(f"/#{view}")
        expect(page.locator(f"#{view}-view")).to_be_visible()  # the scripts have started
        return page

    yield open_view
    for page in pages:
        page.close()
    assert errors == []


@pytest.fixture(scope="module")
def private_empty_service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private")
    with run_service(Stack(directory / "stack"), directory, DAP_READ_TOKEN=READ_TOKEN) as service:
        yield service


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def click_button(page, name):
    get_button(page, name).click()


def click_link(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def accept_dialog(page, action, expected_text=""):
    expect(page.get_by_role("dialog")).to_contain_text(expected_text)
    click_button(page.get_by_role("dialog"), action)


def enter_token(page, token):
    page.get_by_label("Token", exact=True).fill(token)
    page.keyboard.press("Enter")


def hold_requests(page, pattern):
    """Intercept the requests that match `pattern`, and return a function that lets them continue."""
    routes = []
    page.route(re.compile(pattern), lambda route: routes.append(route))

    def release_requests():
        while not routes:
            page.wait_for_timeout(20)
        while routes:
            routes.pop().continue_()

    return release_requests


def correct_prediction(page, image, label):
    page.get_by_label("Choose images").set_input_files(image)
    card = page.locator("#predictions article").first
    card.get_by_text("Wrong? Correct it").click()
    card.get_by_label("Correct label").fill(label)
    page.keyboard.press("Enter")
    expect(card.get_by_role("link", name="the data set")).to_be_focused()


def create_reviewable_job(service, checkpoint, **options):
    jobs = JobRepository(service.stack, service.stack.add)
    return jobs.complete(jobs.create(checkpoint.info.name, review=True, **options), checkpoint)


def test_classify_shows_chosen_dropped_and_pasted_images(open_page, service, images):
    service.stack.rename_label("0", MARKUP)
    page = open_page("classify", token=None)
    page.get_by_label("Choose images").set_input_files(images[0])
    expect(page.locator("#predictions h3")).to_have_text([MARKUP])
    expect(page.locator("#predictions .bar")).to_have_count(3)
    page.evaluate(DISPATCH_FILE_EVENT, ["#classify-drop", "drop", list(images[16].read_bytes())])
    page.evaluate(DISPATCH_FILE_EVENT, ["body", "paste", list(b"no image")])
    expect(page.locator("#predictions h3")).to_have_text(["2", MARKUP])
    expect(page.locator("#predictions .warning")).to_contain_text("not an image")


def test_classify_explains_unknown_image(open_page):
    page = open_page("classify")
    red_pixel = {"name": "a.ppm", "mimeType": "", "buffer": b"P6 1 1 255 \xff\0\0"}
    page.get_by_label("Choose images").set_input_files(red_pixel)
    expect(page.locator("#predictions h3")).to_have_text("Unknown image")
    expect(page.locator("#predictions")).to_contain_text("only rank the known labels")


def test_train_publishes_directory_and_corrections_across_reloads(open_page, service, data, tmp_path):
    threes, fours = (sorted((data / "mid" / label).iterdir()) for label in "34")
    # `three` and `triple` show the same digit, so the report has mistakes.
    create_labelled_directory(
        tmp_path / "wrap/images", three=threes[:15], four=fours, triple=threes[15:], broken=[]
    )
    (tmp_path / "wrap/images/four" / fours[0].name).rename(tmp_path / "wrap/images/three/misfiled.png")
    (tmp_path / "wrap/images/four").rename(tmp_path / 'wrap/images/four"')
    (tmp_path / "wrap/images/broken/a.png").write_bytes(b"no image")
    page = open_page("classify", token=None)
    correct_prediction(page, threes[0], "first correction")
    correct_prediction(page, threes[0], MARKUP)
    page.keyboard.press("Enter")
    page.get_by_label("Choose a directory").set_input_files(tmp_path / "wrap")
    enter_token(page, "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("refused that token")
    enter_token(page, TOKEN)
    page.get_by_label("Quick").check()
    page.reload()
    expect(page.locator("#label-cards h3")).to_have_text([MARKUP, "broken", 'four"', "three", "triple"])
    expect(page.locator("#dataset-summary")).to_contain_text("5 labels, 61 images")
    expect(page.get_by_label("Quick")).to_be_checked()
    click_button(page, "Train")
    expect(page.get_by_role("progressbar", name="Progress")).to_be_visible()
    page.reload()
    expect(page.get_by_role("columnheader", name="Recall")).to_be_visible(timeout=120_000)
    page.reload()
    expect(page.locator("#jobs figure img").first).to_have_js_property("naturalWidth", 8)
    suspect = page.locator("#jobs figure", has_text='misfiled.png: labelled three, but resembles four"')
    expect(suspect.locator("img")).to_have_js_property("naturalWidth", 8)
    for text in ("left out: broken", "all tasks competing", "confidence interval"):
        expect(page.locator("#jobs")).to_contain_text(text)
    assert "wrap" not in service.stack.get_state().tasks
    click_button(page, "Publish")
    expect(page.get_by_role("alert")).to_contain_text("wrap is live")
    labels = service.anonymous_client.get("/v1/tasks").json()["tasks"][1]["labels"]
    assert labels == [MARKUP, 'four"', "three", "triple"]
    click_link(page, "Train")
    expect(page.get_by_label("Task name")).to_be_visible()
    expect(page.locator("#label-cards h3")).to_have_count(0)


def test_train_ignores_repeated_drop_and_removes_single_image(open_page, data):
    page, first_image = open_page("train"), min((data / "mid/3").iterdir())
    summary = page.locator("#dataset-summary")
    page.get_by_label("Choose a directory").set_input_files(data / "mid")
    expect(summary).to_contain_text("2 labels, 60 images")
    page.get_by_label("Choose a directory").set_input_files(data / "mid")
    expect(page.get_by_role("alert")).to_contain_text("60 files")
    get_button(page, f"Remove {first_image.name} from 3").dblclick()
    expect(summary).to_contain_text("2 labels, 59 images")
    expect(page.locator(".thumbnail button:focus")).to_have_count(1)
    page.reload()
    expect(summary).to_contain_text("2 labels, 59 images")
    click_button(page, "Remove 4")
    expect(page.locator("#label-cards h3")).to_have_text(["3"])


def test_train_summarizes_archive_and_label_file(open_page, data, images, tmp_path):
    page = open_page("train")
    summary = page.locator("#dataset-summary")
    archive = {"name": "digits.zip", "mimeType": "application/zip", "buffer": create_zip(data / "mid")}
    page.get_by_label("Choose files").set_input_files(archive)
    expect(summary).to_contain_text("2 labels, 60 images")
    expect(page.get_by_label("Task name")).to_have_value("digits")
    page.locator(".thumbnail button").first.click()
    expect(summary).to_contain_text("2 labels, 59 images")
    click_button(page, "Clear the data set")
    accept_dialog(page, "Clear")
    expect(summary).to_be_hidden()
    create_labelled_directory(tmp_path / "export", images=images[:4])
    rows = [f"images/{image.name},{label},x" for image, label in zip(images, "aabb", strict=False)]
    (tmp_path / "export/metadata.csv").write_text("\n".join(["file_name,first,second", *rows]))
    page.get_by_label("Choose a directory").set_input_files(tmp_path / "export")
    expect(summary).to_contain_text("--label-column")
    page.get_by_label("Label column").fill("first")
    page.keyboard.press("Tab")
    expect(page.locator("#label-cards h3")).to_have_text(["a", "b"])
    expect(page.locator("#label-cards img")).to_have_count(4)


def test_train_warns_of_replacement_and_keeps_dataset_of_cancelled_job(open_page, service, images):
    page = open_page("train")
    page.get_by_label("Or name a label").fill("0")
    page.keyboard.press("Enter")
    page.get_by_label("Task name").fill("low")
    click_button(page, "Train")
    expect(page.get_by_role("alert")).to_contain_text("Add images")
    page.evaluate(DISPATCH_FILE_EVENT, ["#label-cards article", "drop", list(images[0].read_bytes())])
    expect(page.locator("#label-cards img")).to_have_count(1)
    expect(page.get_by_role("alert")).to_be_hidden()
    click_button(page, "Train")
    accept_dialog(page, "Train a replacement", "loses these labels: 1, 2.")
    page.get_by_role("button", name=re.compile("Cancel the job|Discard")).click()
    expect(page.get_by_role("alert")).to_contain_text("Discarded")
    click_link(page, "Train")
    expect(page.locator("#label-cards img")).to_have_count(1)
    assert service.write_client.get("/v1/jobs").json()["jobs"][0]["status"] == "cancelled"


def test_jobs_publishes_job_of_another_client_only_against_the_reviewed_version(
    open_page, service, checkpoints
):
    create_reviewable_job(service, modify_checkpoint(checkpoints["mid"], name="low"), replace=True)
    page = open_page("jobs", is_polling=False)
    page.get_by_role("listitem").filter(has_text="Ready for review").first.get_by_role("link").click()
    click_button(page, "Publish")
    version = service.stack.rename_label("0", "zero").version
    accept_dialog(page, "Replace", "loses these labels: 0, 1, 2.")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was changed")
    assert service.stack.version == version
    click_button(page, "Publish")
    accept_dialog(page, "Replace", "zero")
    expect(page.locator("#jobs h3")).to_have_text("low: Published")
    assert service.anonymous_client.get("/v1/tasks").json()["tasks"][0]["labels"] == ["3", "4"]


def test_jobs_discards_unreadable_job(open_page, service, checkpoints):
    job = create_reviewable_job(service, checkpoints["mid"])
    service.stack.store.put(f"jobs/{job.id}.json", b"{", replace=True)
    row = open_page("jobs").get_by_role("listitem").filter(has_text=job.id)
    click_button(row, "Discard")
    expect(row).to_contain_text("Discarded")


def test_tasks_queues_dialog_of_upload_behind_open_dialog(open_page, service, checkpoints, tmp_path):
    service.stack.add(checkpoints["high"])
    # This task duplicates `low` under other labels, and `low` wins the ties.
    modify_checkpoint(checkpoints["low"], name=f"z{MARKUP}", labels=["a", "b", "c"]).save(
        tmp_path / "task.pt"
    )
    page = open_page("tasks")
    release_dry_run = hold_requests(page, "dry_run")
    page.get_by_label("Upload a checkpoint").set_input_files(tmp_path / "task.pt")
    expect(page.locator("#activity")).to_contain_text("Checking task.pt")
    click_button(page, "Remove low")
    release_dry_run()
    expect(page.locator("#activity")).to_be_hidden()
    expect(page.get_by_role("dialog")).to_have_accessible_name("Remove low?")
    click_button(page, "Cancel")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"Checked on \d+ validation images"))
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("Old labels take.* predicted as [012]"))
    accept_dialog(page, "Add", "with all tasks competing")
    expect(page.locator("#task-cards h3")).to_have_text(["high", "low", f"z{MARKUP}"])


def test_tasks_refuses_stale_removal_and_shows_current_version(open_page, service, checkpoints):
    page = open_page("tasks", is_polling=False)
    click_button(page, "Remove low")
    newer_task = modify_checkpoint(checkpoints["mid"], name="low")
    version = service.stack.add(newer_task, replace=True, drop_labels=True).version
    accept_dialog(page, "Remove", "0, 1, 2")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was changed")
    expect(page.locator("#version")).to_have_text(f"Version {version}")
    expect(get_button(page, "Remove low")).to_be_focused()
    assert service.stack.version == version
    release_removal = hold_requests(page, "tasks/low")
    click_button(page, "Remove low")
    accept_dialog(page, "Remove", "3, 4")
    expect(page.locator("#activity")).to_contain_text("Removing low")
    expect(page.get_by_role("alert")).to_be_hidden()
    release_removal()
    expect(page.get_by_text("No tasks yet")).to_be_visible()
    expect(page.locator("#tasks-view :focus")).to_have_count(1)


def test_tasks_renames_and_retires_labels_and_download_lists_them(open_page, service, checkpoints):
    page = open_page("tasks")
    page.get_by_text("Rename or retire labels").click()
    click_button(page, "Rename 0 in low")
    page.get_by_label("New name").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(get_button(page, f"Rename {MARKUP} in low")).to_be_focused()
    click_button(page, "Retire 1 in low")
    accept_dialog(page, "Retire")
    expect(page.get_by_role("alert")).to_contain_text("retire 1")
    assert service.stack.get_state().tasks["low"].relabelled == {"0": MARKUP, "1": None}
    with page.expect_download() as download:
        click_button(page, "Download low")
    assert download.value.path().read_bytes() == checkpoints["low"].data
    expect(page.get_by_role("alert")).to_contain_text(f"0 renamed to {MARKUP}, 1 retired")


def test_history_rollback_lists_what_goes_away(open_page, service, checkpoints):
    version = service.stack.add(checkpoints["mid"]).version
    page = open_page("history")
    click_button(page, f"Roll back to version {version - 1}")
    expect(page.get_by_role("dialog")).to_contain_text("Tasks that go away: mid.")
    page.keyboard.press("Escape")
    click_button(page, f"Roll back to version {version - 1}")
    assert service.stack.version == version
    accept_dialog(page, "Roll back", "Labels that go away: 3, 4.")
    expect(page.locator("#versions h3").first).to_contain_text(f"roll back to version {version - 1}")


def test_history_lists_each_version_once_after_double_click(open_page, service):
    version = service.stack.set_unknown_rate(0.1).version
    page = open_page("classify")
    page.route("**/v1/versions?*", lambda route: route.continue_(url=f"{route.request.url}&limit=1"))
    page.get_by_role("link", name="History").dblclick()
    get_button(page, "Show older versions").dblclick()
    expected_titles = [re.compile(f"^Version {number}:") for number in (version, version - 1)]
    expect(page.locator("#versions h3")).to_have_text(expected_titles)


def test_page_follows_the_stack_and_clears_resolved_errors(open_page, service, checkpoints):
    page = open_page("tasks")
    expect(page.locator("#task-cards h3")).to_have_text(["low"])
    expect(page.locator("#task-cards")).to_contain_text("with all tasks competing")
    page.context.set_offline(True)
    click_button(page, "Download low")
    errors = page.get_by_text("does not respond").locator("visible=true")
    expect(errors).to_have_count(2)
    version = service.stack.add(checkpoints["mid"]).version
    page.context.set_offline(False)
    expect(page.locator("#task-cards h3")).to_have_text(["low", "mid"])
    expect(page.locator("#version")).to_have_text(f"Version {version}")
    expect(errors).to_have_count(0)


def test_page_asks_reader_for_read_token_and_keeps_it(open_page, private_empty_service):
    page = open_page("classify", token=None, url=private_empty_service.url)
    expect(page.get_by_role("dialog")).to_contain_text("DAP_READ_TOKEN")
    click_button(page, "Cancel")
    click_button(page, "Enter the token")
    enter_token(page, READ_TOKEN)
    expect(page.get_by_text("no labels yet")).to_be_visible()
    click_link(page, "Jobs")
    enter_token(page, "wrong")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("refused that token.*DAP_TOKEN"))
    click_button(page, "Cancel")
    expect(page.locator("#load-error")).to_contain_text("write token")
    click_link(page, "History")
    expect(page.get_by_text("No versions yet")).to_be_visible()


def test_page_of_empty_stack_offers_no_upload_and_fits_a_phone(open_page, private_empty_service):
    page = open_page("tasks", url=private_empty_service.url)
    page.set_viewport_size({"width": 340, "height": 700})
    expect(page.get_by_text("has no base yet")).to_be_visible()
    expect(page.get_by_text("Upload a checkpoint")).to_be_hidden()
    texts = {
        "history": "No versions",
        "jobs": "No jobs",
        "train": "Drop a directory",
        "classify": "no labels",
    }
    for view, text in texts.items():
        page.goto(f"/#{view}")
        expect(page.get_by_text(text)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_page_links_to_api_description(open_page):
    page = open_page("classify")
    click_link(page, "API")
    expect(page.get_by_text("/v1/classify").first).to_be_visible()


def test_review_view_explains_how_to_turn_capture_on(open_page):
    expect(open_page("review").locator("#review-capture-off")).to_be_visible()


def test_review_view_selects_labels_discards_and_trains(open_page, capture_service, data):
    capture_service.capture(sorted((data / "mid" / "4").iterdir())[:20])
    page = open_page("review", url=capture_service.url)
    checkboxes = page.get_by_role("group", name="Group 1", exact=True).get_by_role("checkbox")
    selection = page.locator("#review-selection")
    expect(page.locator(".image-grid img").first).to_have_js_property("naturalWidth", 32)
    checkboxes.nth(0).click()
    checkboxes.nth(2).click(modifiers=["Shift"])
    expect(selection).to_have_text("3 images selected")
    for key in ("Escape", "Space", "Shift+ArrowLeft"):
        page.keyboard.press(key)
    expect(selection).to_have_text("2 images selected")
    page.keyboard.press("Delete")
    accept_dialog(page, "Discard", "2 images")
    expect(page.get_by_role("link", name="Unlabelled (18)")).to_be_visible()

    group_size = checkboxes.count()
    checkboxes.first.focus()
    for key in ("Control+a", "Enter"):
        page.keyboard.press(key)
    page.keyboard.type(f"{MARKUP}\n")
    click_link(page, f"Labelled ({group_size})")
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    expect(page.locator("#review-accuracy")).to_contain_text("0%")
    page.locator("#review-train").click()
    expect(page.locator("#jobs")).to_contain_text("of the 18 predictions in the random sample")
    click_button(page, "Publish")
    expect(page.locator("#jobs")).to_contain_text("went live")
