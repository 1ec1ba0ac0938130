"""The page in Chromium. Tests that take `url` run on the server and on a report."""

import re
import shutil

import pytest
from playwright.sync_api import expect
from support.dashboards import (
    FORMAT_1,
    MARKUP,
    SVG,
    chart,
    make_group,
    served,
    shown,
    visit,
    write_run,
    write_run_with_images,
)

from etude.dashboard import report
from etude.dashboard.run import Run
from etude.store.run_folder import RunFolder


@pytest.fixture(scope="module")
def url(medium, run_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    with shown(medium, folder, run_dir, write_run(folder / "other", lr=0.5)) as url:
        yield url


def test_curves_compare_runs_and_lead_to_a_steps_episodes_by_keyboard(page, url):
    visit(page, url)
    reward = chart(page, "Training reward")
    expect(reward.locator(".series")).to_have_count(2)
    expect(chart(page, "Validation reward").locator("path.dashed")).to_have_count(2)
    expect(chart(page, "Where the time goes")).to_contain_text("Sampling75%")
    expect(chart(page, "KL")).to_have_count(0)
    expect(page.locator(".summary").first).to_contain_text(re.compile(r"Best0\.667step 3"))
    expect(page.locator(".warning").last).to_contain_text("other: No signal")

    page.get_by_role("button", name="other").press("Enter")
    expect(page.get_by_role("button", name="other")).to_have_attribute("aria-pressed", "false")
    expect(page.get_by_role("button", name="other")).to_be_focused()
    page.reload()
    expect(reward.locator(".series")).to_have_count(1)
    for key in ("End", "ArrowLeft"):
        reward.locator(".plot").press(key)
    expect(reward.locator(".tip")).to_have_text(re.compile(r"Step 2.*0\.5$"))
    page.keyboard.press("Enter")
    expect(page.locator(".row .title")).to_have_text(["Up 50% in a_b?"])


def test_a_group_shows_each_calls_role_messages_tokens_and_advantage(page, url):
    visit(page, url, view="episodes")
    expect(page.locator(".episode .reward")).to_have_text(["reward1", "reward0.25"])
    expect(page.locator(".call > summary .badge")).to_have_text(
        ["not trained", "trained +0.5", "not trained", "trained −0.25"]  # noqa: RUF001
    )
    first = page.locator(".episode").first
    expect(first.locator("h4")).to_have_text(["1plan", "2write"])
    expect(first.locator(".part.tool")).to_have_text(["tool result Zürich"])  # the first calls are the same
    first.locator("summary").first.press("Enter")
    expect(first.locator(".part.tool")).to_have_text(["calls look_up{}", "tool result Zürich"])
    expect(first.locator(".trained .text")).to_have_text("Reply of train-3-0 é")
    expect(first.locator(".trained .token").first).to_have_attribute("title", "Probability 25%")
    expect(first.locator(".trained .token").last).to_have_attribute("title", "Probability 6.25%")
    expect(first.locator(".message")).to_have_text("userWhich city?")

    page.locator(".row").first.press("ArrowDown")
    expect(page.locator(".episode > header .badge")).to_have_text(["failed", "unscored"])
    page.reload()
    expect(page.locator(".row[aria-current=true]")).to_contain_text("Up 50%")


def test_filters(page, url):
    visit(page, url, view="episodes")
    chips = page.locator(".chip:not(.other)")
    expect(chips).to_have_count(16)
    page.keyboard.press("/")
    page.keyboard.type("50% IN")
    expect(chips).to_have_count(4)
    page.get_by_label("Outcome").select_option("failed")
    expect(chips).to_have_count(1)
    for state, count in [
        ({"text": "ZÜRICH"}, 15),
        ({"text": "finish_reason"}, 0),
        ({"text": "of train-3-1"}, 1),
        ({"step": 0}, 6),
        ({"step": 3, "split": "val"}, 3),
        ({"min_reward": 0.25, "max_reward": 0.5}, 2),
        ({"max_reward": 0, "split": "train"}, 2),
    ]:
        visit(page, url, view="episodes", **state)
        expect(chips).to_have_count(count)


def test_a_long_list_comes_in_parts_and_a_slow_search_finds_it_all(page, tmp_path, monkeypatch):
    monkeypatch.setattr("etude.dashboard.episodes._ANSWER_S", -1)  # so each answer covers one group
    monkeypatch.setattr("etude.dashboard.episodes._SEARCHED_AT_ONCE", 3)
    groups = [make_group(f"train-{n}", f"Task {n}", [1]) for n in range(62)]
    RunFolder(write_run(tmp_path / "run")).episodes.put(9, "train", "rl", [group[0] for group in groups])
    with served(tmp_path / "run") as url:
        visit(page, url, view="episodes", step=9)
        expect(page.locator(".count")).to_have_text("62 episodes in 62 groups")
        expect(page.locator(".row")).to_have_count(60)
        page.get_by_role("button", name="More groups").click()
        expect(page.locator(".row .title")).to_have_text([f"Task {n}" for n in reversed(range(62))])
        visit(page, url, view="episodes", split="val", text="held out 1")
        expect(page.locator(".row .title")).to_have_text(["Held out 1"] * 3)
        expect(page.locator(".searching")).to_have_count(0)
        expect(page.locator(".task h2")).to_have_text("Held out 1")


def test_a_validation_task_before_and_after_training(page, url):
    visit(page, url, view="changes")
    expect(page.locator(".tally")).to_have_text("2 better, 1 worse, 0 the same")
    page.get_by_label("Before").select_option("warm_start")
    expect(page.locator(".tally")).to_have_text("1 better, 1 worse, 1 the same")
    page.locator("select[name=kind]").select_option("worse")
    expect(page.locator(".episode h3")).to_have_text(["Warm start", "Step 3"])
    expect(page.locator(".call:last-child .reply .text")).to_have_text(
        ["Reply of val-warm_start-2-0 é", "Reply of val-3-2-0 é"]
    )


def test_markup_from_a_model_stays_text(page, url):
    requested = []
    page.on("request", note := lambda request: requested.append(request.url))
    for tokens in ("on", "off"):
        visit(page, url, view="episodes", step=1, tokens=tokens, text=MARKUP)
        expect(page.locator(".reply .text")).to_have_text([MARKUP, ""])  # all of the reply is reasoning
        for selector in (".row .title", ".task h2", ".answer .text", ".error .text", ".message .text"):
            expect(page.locator(selector)).to_have_text(MARKUP)
        expect(page.locator(".task dd")).to_contain_text(str(2**63 - 1))
        expect(page.locator("img, #view script")).to_have_count(0)
    visit(page, url)
    expect(chart(page, MARKUP)).to_have_count(1)
    visit(page, url, view="settings")
    expect(page.locator("tr.differs")).to_have_text("train.lr0.0010.5")
    expect(page.locator("tbody")).to_contain_text("<img src=x")
    page.remove_listener("request", note)
    assert page.evaluate("window.ran") is None
    assert all(address.startswith(url) for address in requested)


def test_an_empty_folder_fills_as_a_run_writes_and_a_lost_server_is_noticed(page, tmp_path):
    folder = RunFolder(tmp_path)
    with served(tmp_path) as url:
        for view, note in [
            ("", "No steps yet"),
            ("changes", "Nothing to compare"),
            ("episodes", "No episodes"),
        ]:
            visit(page, url, view=view)
            expect(page.locator(".empty")).to_contain_text(note)
        assert not list(tmp_path.iterdir())
        with folder.claim():
            folder.rewind(None, {}, {})
            for step in (1, 2):
                folder.episodes.put(step, "train", "rl", make_group(f"train-{step}", f"Task {step}", [0, 1]))
                folder.metrics.append({"step": step, "reward_mean": 0.5})
                expect(page.locator(".row")).to_have_count(step)
                expect(page.locator(".task h2")).to_have_text("Task 1")  # what is being read stays open
            expect(page.locator(".strip").first.locator(".token")).to_have_count(21)  # there is no tokenizer
            page.get_by_role("link", name="Curves").click()
            expect(page.locator(".summary .state")).to_have_text("training")
        expect(page.locator(".summary .state")).to_have_text("stopped")
    expect(page.locator("#notice")).to_contain_text("not answering")
    expect(page.locator(".series circle")).to_have_count(2)


def test_a_report_of_format_1_says_what_it_leaves_out_in_either_theme(page, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "EPISODE_BYTES", 12_000)
    runs = Run.open_all([shutil.copytree(FORMAT_1 / "run", tmp_path / "run")])
    (held,) = report.write_report(runs, tmp_path / "report.html")
    visit(page, (tmp_path / "report.html").as_uri(), view="episodes", split="train")
    expect(page.locator("#notice")).to_contain_text(
        f"the text of {held['episodes_held']} of the run's 24 episodes"
    )
    expect(page.locator(".count")).to_have_text("16 episodes in 4 groups")
    page.locator(".row", has_not_text="rewards only").first.click()
    expect(page.locator(".reply.trained").first).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 246, 244)")
    page.get_by_role("button", name="Use the dark theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 19, 22)")


def test_an_online_run_has_no_validation_and_lists_episodes_by_what_was_asked(page, tmp_path):
    folder = RunFolder(tmp_path)
    unset = {
        "run_dir": ".",
        "data": {"train": None, "val": None},
        "agent": {"function": None},
        "train": {"steps": None},
    }
    folder.rewind(None, {}, unset)
    episodes = [
        make_group(f"train-{n}", f"Request {n}", [reward])[0] for n, reward in enumerate([None, 0, 1])
    ]
    for episode in episodes:
        episode.task = {"task_id": "chat"}
    episodes[0].calls = []
    folder.episodes.put(1, "train", "rl", episodes)
    folder.metrics.append({"step": 1, "reward_mean": 0.5})
    with served(tmp_path) as url:
        visit(page, url)
        expect(page.locator(".summary")).to_contain_text("not in this run")
        expect(page.locator(".plot")).to_have_count(1)
        page.get_by_role("link", name="Episodes").click()
        expect(page.locator(".row .title")).to_have_text(["Request 2", "Request 1", "task_id: chat"])
        expect(page.locator(".task dd")).to_have_text("chat")
        page.get_by_role("link", name="Before and after").click()
        expect(page.locator(".empty")).to_contain_text("Nothing to compare")


def test_images_are_shown_where_they_stand_and_no_other_data_url_is(page, show, tmp_path):
    with_images = show(write_run_with_images(tmp_path / "run"))

    def widths(selector):
        decode = "images => Promise.all(images.map(image => image.decode().then(() => image.naturalWidth)))"
        return page.locator(f"{selector} img").evaluate_all(decode)

    visit(page, with_images, view="episodes")
    expect(page.locator(".task h2")).to_have_text(f"image: [image] · logo: {SVG}")
    page.locator(".call > summary").first.click()
    expect(page.locator(".message img")).to_have_count(2)
    assert [widths(part) for part in (".task", ".message", ".tool", ".answer")] == [
        [400],
        [400] * 2,
        [31] * 2,
        [32] * 2,
    ]
    expect(page.locator(".task dd").last).to_have_text(SVG)

    thumbnail = page.locator(".task .picture")
    before = thumbnail.bounding_box()["height"]
    thumbnail.press("Enter")
    assert before < 200 < thumbnail.bounding_box()["height"]

    visit(page, with_images, view="episodes", text="image/png")
    expect(page.locator(".list")).to_contain_text("No episode matches")
