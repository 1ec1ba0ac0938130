"""Finding and reading episodes in Chromium. Tests that take `show` run on the server and on a report."""

import math
import re

import pytest
from playwright.sync_api import expect
from support.dashboards import (
    IMAGE_FILES,
    TOKENIZER_FILE,
    long_episode,
    make_call,
    make_group,
    new_run,
    served,
    shown,
    visit,
)
from support.images import as_url

from etude.dashboard import report
from etude.records import Evaluation
from etude.store.episode_reader import EpisodeReader
from etude.store.run_folder import RunFolder
from etude.store.validations import Validation


def run_of(path, *groups):
    folder = new_run(path / "run", {"model": {"path": str(TOKENIZER_FILE.parent)}})
    for step, group in enumerate(groups, 1):
        folder.episodes.put(step, "train", "rl", group)
    return folder.path


def saying(*messages, reply="Yes", **fields):
    (episode,) = make_group("train-1", "Which?", [1])
    episode.calls = [make_call("agent", [{"role": "user", "content": m} for m in messages], reply, **fields)]
    return [episode]


def validated(path, rewards_by_step):
    folder = new_run(path / "run")
    for step, tasks in rewards_by_step.items():
        groups = [make_group(f"val-{step}-{n}", f"Task {n}", rewards) for n, rewards in enumerate(tasks)]
        folder.episodes.put(step, "val", "rl", [episode for group in groups for episode in group])
        folder.validation_log.append(Validation(Evaluation("rl", step, 0.5, 1, 0, 0, {})).as_row())
    return folder.path


def test_search_finds_numbers_and_json_as_shown_and_marks_them(page, show, tmp_path):
    group = saying("start\n" * 40 + "The  Needle\nis here\n" + "end\n" * 40)
    group[0].task |= {"id": 90210, "where": {"city": "Zürich", "rooms": [1.0, 2.5], "note": 'a "b"'}}
    group[0].task["sizes"] = [0.00001, 1e-7, 1e22, -0.0, math.nan, {}, True]
    group[0].answer = 4711
    url = show(run_of(tmp_path, group, make_group("train-2", "Another", [1])))
    for text, marked in [
        ("4711", "4711"),
        ("90210", "90210"),
        ("0.00001, 1e-7, 1e+22, 0, null, {}, true", "0.00001, 1e-7, 1e+22, 0, null, {}, true"),
        ('"city": "zürich"', '"city": "Zürich"'),
        ('"rooms": [ 1, 2.5 ]', '"rooms": [ 1, 2.5 ]'),
        (r"a \"b\"", r"a \"b\""),
        ("the needle IS", "The Needle is"),
    ]:
        visit(page, url, view="episodes", text=text)
        expect(page.locator(".opened mark")).to_have_text(marked)
        expect(page.locator(".count")).to_have_text("1 episode in 1 group")
    expect(page.locator(".message .fold")).to_have_count(2)  # the match stands between them
    for text, count in [('a "b"', 1), ("prompt_tokens", 0), ("4711 90210", 0)]:
        visit(page, url, view="episodes", text=text)
        expect(page.locator(".list")).to_contain_text("1 episode" if count else "No episode matches")


def test_search_folds_case_as_unicode_does_and_marks_whole_letters(page, show, tmp_path):
    group = saying("Größe: 𐐀 Straße, MASSE, ﬁle, ΟΔΟΣ, ılık, İz, next\x85line")  # noqa: RUF001
    url = show(run_of(tmp_path, group))
    for text, marked in [
        ("STRASSE", "Straße"),
        ("maẞe", "MASSE"),
        ("𐐨 stras", "𐐀 Straß"),
        ("se, m", "ße, M"),
        ("FILE", "ﬁle"),
        ("οδοσ", "ΟΔΟΣ"),
        ("ilik", None),
        ("ıLıK", "ılık"),  # noqa: RUF001
        ("i\u0307z", "İz"),
        ("next line", "next\x85line"),
    ]:
        visit(page, url, view="episodes", text=text)
        expect(page.locator(".list")).to_contain_text("1 episode" if marked else "No episode matches")
        expect(page.locator(".opened mark")).to_have_text([marked] if marked else [])


def test_search_looks_in_a_fields_whole_value_and_not_in_its_name(page, show, tmp_path):
    group = saying("Which?")
    group[0].task |= {"address": {"city": "Bern"}}
    url = show(run_of(tmp_path, group))
    for text, shows in [("city", "1 episode"), ("address", "No episode matches")]:
        visit(page, url, view="episodes", text=text)
        expect(page.locator(".list")).to_contain_text(shows)


def test_a_live_search_looks_only_in_new_episodes_and_keeps_what_is_open(page, tmp_path, monkeypatch):
    def store(step, question):
        folder.episodes.put(step, "train", "rl", make_group(f"train-{step}", question, [0, 1]))
        folder.metrics.append({"step": step})

    def search(reader, text, numbers, search=EpisodeReader.search):
        searched.extend(numbers)
        return search(reader, text, numbers)

    folder, searched, titles = new_run(tmp_path), [], page.locator(".row .title")
    monkeypatch.setattr(EpisodeReader, "search", search)
    monkeypatch.setattr("etude.dashboard.episodes._ANSWER_S", -1)  # so each answer covers one episode
    monkeypatch.setattr("etude.dashboard.episodes._SEARCHED_AT_ONCE", 1)
    with served(tmp_path) as url:
        visit(page, url, view="episodes", text="needle")
        expect(page.locator(".list")).to_contain_text("No episode matches")
        store(1, "Needle 1")
        expect(page.locator(".task h2")).to_have_text("Needle 1")
        opened = page.locator(".task h2").element_handle()
        searched.clear()
        store(2, "Hay")
        store(3, "Needle 3")
        expect(titles).to_have_text(["Needle 3", "Needle 1"])
        assert sorted(searched) == [3, 4, 5, 6]
        assert opened.evaluate("node => node.isConnected")

        folder.rewind(None, {}, {})  # a resume gives the same numbers to other episodes
        store(1, "Hay")
        store(2, "Needle 2")
        expect(titles).to_have_text(["Needle 2"])


def test_a_live_searchs_list_stays_still_while_it_is_scrolled(page, tmp_path):
    folder = RunFolder(run_of(tmp_path, [make_group(f"train-{n}", "Needle", [1])[0] for n in range(40)]))
    with served(folder.path) as url:
        visit(page, url, view="episodes", text="needle")
        expect(page.locator(".count")).to_have_text("40 episodes in 40 groups")
        page.locator(".list").evaluate("node => node.scrollTop = 200")
        folder.episodes.put(2, "train", "rl", make_group("train-40", "Needle", [1]))
        for _ in range(3):  # the second has the new step, and is drawn before the third
            page.wait_for_event("requestfinished", lambda request: "api/runs" in request.url)
        expect(page.locator(".row")).to_have_count(40)
        page.locator(".list").evaluate("node => node.scrollTop = 0")
        expect(page.locator(".row")).to_have_count(41)


def test_a_filters_match_comes_first_and_groups_sort_by_reward(page, show, tmp_path):
    rewards = {"Middle": [0.5] * 6 + [-1, 0.75], "Best": [1, 1], "Worst": [0, 0], "None": [None]}
    url = show(run_of(tmp_path, *(make_group(f"train-{name}", name, each) for name, each in rewards.items())))
    visit(page, url, view="episodes", outcome="failed")
    expect(page.locator(".row .where")).to_have_text("Step 1 · 1 of 8")
    expect(page.locator(".task header p")).to_contain_text("8 episodes, of which 1 matches")
    expect(page.locator(".episode h3")).to_have_text(["Episode 7", "Episode 8"])
    expect(page.locator(".pick b")).to_have_text([re.compile("1"), "0.75", *["0.5"] * 6])
    for order, titles in [("lowest", "Worst Middle Best None"), ("highest", "Best Middle Worst None")]:
        visit(page, url, view="episodes", sort=order)
        expect(page.locator(".row .title")).to_have_text(titles.split())


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    return run_of(tmp_path_factory.mktemp("long"), [long_episode("train-1", member) for member in range(16)])


def test_any_two_long_episodes_are_shown_from_where_they_part(page, show, long_run):
    visit(page, show(long_run), view="episodes")
    expect(page.locator(".episode h3")).to_have_text(["Episode 16", "Episode 1"])
    for name, columns in [("Episode 16", 1), ("Episode 13", 2)]:
        page.locator(".pick", has_text=name).click()
        expect(page.locator(".episode")).to_have_count(columns)
    expect(page.locator(".episode h3")).to_have_text(["Episode 1", "Episode 13"])
    expect(page.locator(".guide")).to_contain_text("They part at call 13, in its reply.")
    expect(page.locator(".differs")).to_have_text(["0", "12"])
    opened = page.locator(".call[open] .ordinal")
    expect(opened).to_have_text(["13", "30"] * 2)
    assert page.locator(".columns").evaluate("node => node.scrollHeight") < 2 * 900

    page.locator(".call > summary", has_text="file-19-of-12").click()
    page.reload()
    expect(opened).to_have_text(["13", "20", "30"] * 2)
    result = page.locator(".call[open] .tool .text", has_text="file-18-of-12 line 000")
    for label, middles in [("more characters", 1), ("Fold", 0)]:
        result.get_by_role("button", name=label).first.click()
        expect(result.filter(has_text="line 050")).to_have_count(middles)

    page.get_by_role("button", name="Show 12 earlier calls").click()
    page.get_by_role("button", name="Open all").click()
    expect(page.locator(".episode").first.get_by_text("tool result")).to_have_count(29)  # each once


def test_a_pinned_episode_stands_beside_another_groups(page, show, tmp_path):
    first, second = saying("Rules", "Is 12 even?"), saying("Rules", "Is 13 even?")
    visit(page, show(run_of(tmp_path, first, second)), view="episodes")
    page.get_by_role("button", name="Pin").click()
    expect(page.get_by_role("button", name="Unpin")).to_be_visible()
    page.locator(".row").last.click()
    expect(page.locator(".episode h3")).to_have_text(["Step 2 · train-1-0", "Episode 1"])
    expect(page.locator(".guide")).to_have_text("They part at call 1, in what it was sent.")
    expect(page.locator(".differs")).to_have_text(["3", "2"])


def test_a_report_too_small_for_a_group_has_part_of_it_and_says_so(page, long_run, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "EPISODE_BYTES", 900_000)
    with shown("report", tmp_path, long_run) as url:
        visit(page, url, view="episodes", text="fault")
        expect(page.locator(".episode")).to_have_count(2)
        left_out = page.locator(".pick:disabled").count()
        assert 4 < left_out < 14
        expect(page.locator(".picker")).to_contain_text(f"leaves out the text of {left_out} of these 16")
        expect(page.locator(".list")).to_contain_text(f"{left_out} episodes that this report leaves out")


def test_a_reports_tallies_count_what_it_leaves_out(page, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "EPISODE_BYTES", 0)
    path = validated(tmp_path, {10: [[0], [0], [1], [1]], 20: [[1], [1], [0], [1]]})
    with shown("report", tmp_path, path) as url:
        visit(page, url, view="changes")
        expect(page.locator(".tally")).to_have_text("2 better, 1 worse, 1 the same")
        expect(page.locator(".opened .empty")).to_contain_text("Not in this report")
        visit(page, url, view="episodes", max_reward=0)
        expect(page.locator(".count")).to_have_text("3 episodes in 3 groups")
        expect(page.locator(".row", has_text="rewards only")).to_have_count(3)
        visit(page, url, view="episodes", max_reward=0, step=10, text="task")
        expect(page.locator(".count")).to_contain_text("2 episodes that this report leaves out")


def test_before_and_after_opens_the_task_asked_for_with_one_episode_of_each(page, show, tmp_path):
    url = show(validated(tmp_path, {10: [[0, 0, 1, 0], [None] * 4], 20: [[0, 1, 1, 1], [1] * 4]}))
    visit(page, url, view="changes")
    expect(page.locator(".tally")).to_have_text("1 better, 0 worse, 0 the same, 1 not scored at both")
    expect(page.locator(".episode h3")).to_have_text(["Step 10 · 1", "Step 20 · 2"])
    expect(page.locator(".episode").last).to_be_in_viewport()
    visit(page, url, view="episodes", step=10)
    page.get_by_role("link", name="before and after training").click()
    expect(page.locator(".row[aria-current=true] .title")).to_have_text("Task 1")
    expect(page.locator(".task h2")).to_have_text("Task 1")
    visit(page, url, view="changes", task=7)
    expect(page.locator(".opened")).to_have_text("That task was not validated at these moments")


def test_a_reload_keeps_the_group_and_back_undoes_a_filter(page, tmp_path):
    folder = new_run(tmp_path)
    folder.episodes.put(1, "train", "rl", make_group("train-1", "First", [0, 1]))
    with served(tmp_path) as url:
        visit(page, url)
        page.get_by_role("link", name="Episodes").click()
        expect(page.locator(".task h2")).to_have_text("First")
        folder.episodes.put(2, "train", "rl", make_group("train-2", "Second", [0, -1]))
        page.reload()
        expect(page.locator(".row .title")).to_have_text(["Second", "First"])
        expect(page.locator(".task h2")).to_have_text("First")

        page.get_by_label("Outcome").select_option("failed")
        for typed in ("sec", "ond"):
            page.get_by_label("Text").press_sequentially(typed)
            expect(page).to_have_url(re.compile(f"text=[a-z]*{typed}"))
        page.go_back()
        expect(page.get_by_label("Text")).to_have_value("")
        expect(page.get_by_label("Outcome")).to_have_value("failed")
        page.go_back()
        expect(page.locator(".row")).to_have_count(2)
        expect(page.locator(".task h2")).to_have_text("First")


def test_a_resume_that_repeats_a_step_replaces_what_the_page_had(page, tmp_path):
    folder = new_run(tmp_path)
    with served(tmp_path) as url:
        visit(page, url, view="episodes")
        for question in ("Before the crash", "After it"):
            folder.rewind(None, {}, {})
            folder.episodes.put(1, "train", "rl", make_group("train-1", question, [1]))
            expect(page.locator(".row .title")).to_have_text([question])
            expect(page.locator(".message .text")).to_have_text(question)


def test_a_fold_keeps_characters_whole_and_sql_after_arabic_keeps_its_order(page, show, tmp_path):
    family, sql = "👩‍👩‍👧", "مرحبا بك SELECT 1 WHERE x IN ('علي', 'عمر', 25);"
    url = show(run_of(tmp_path, saying("x" + family * 200, sql, reply=sql)))
    left_edges = """(node, parts) => {
        const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT), places = [];
        while (walker.nextNode())
            for (let i = 0; i < walker.currentNode.length; i++) places.push([walker.currentNode, i]);
        return parts.map((part) => {
            const [text, index] = places[node.textContent.indexOf(part)], range = new Range();
            range.setStart(text, index), range.setEnd(text, index + 1);
            return range.getBoundingClientRect().left;
        });
    }"""
    visit(page, url, view="episodes")
    folded = re.compile(rf"^x({family})+[\d,]+ more characters({family})+$")
    expect(page.locator(".message .text").first).to_have_text(folded)
    for block in (page.locator(".message .text").last, page.locator(".reply .text")):
        edges = block.evaluate(left_edges, ["بك", "مرحبا", "SELECT", "علي", "عمر", "25", ";"])
        assert edges == sorted(edges)


def test_reasoning_stands_apart_and_once(page, show, tmp_path):
    group = saying("Which?", reply="<think>Two cities</think>Bern", reasoning="Two cities")
    visit(page, show(run_of(tmp_path, group)), view="episodes")
    expect(page.locator(".reply .text")).to_have_text(["<think>Two cities", "</think>Bern"])
    expect(page.locator(".reasoning .token").first).to_have_attribute("title", "Probability 25%")


def test_tokens_can_be_shaded_by_the_teachers_signal(page, show, tmp_path):
    path = run_of(tmp_path, saying("Which?", reply="No", teacher_log_ratios=[2.0, -0.5]))
    RunFolder(path).metrics.append({"step": 1, "teacher_kl": 0.75})
    visit(page, show(path), view="episodes")
    expect(page.locator(".call > summary")).to_contain_text("teacher's signal \N{MINUS SIGN}0.75")
    page.get_by_label("Tokens").select_option("teacher")
    expect(page.locator(".discouraged")).to_have_text("N")
    expect(page.locator(".encouraged")).to_have_attribute("title", "Probability 25%; teacher's signal +0.5")


def test_an_advantage_of_zero_is_trained_only_by_a_teacher(page, show, tmp_path):
    groups = saying("Which?", reply="No", teacher_log_ratios=[2.0, -0.5]), saying("Which?", reply="No")
    for (episode,) in groups:
        episode.advantage = episode.calls[0].advantage = 0.0
    taught, alone = (run_of(tmp_path / name, group) for name, group in zip("ab", groups, strict=True))
    RunFolder(taught).metrics.append({"step": 1, "teacher_kl": 0.75})
    visit(page, show(taught), view="episodes", tokens="teacher")
    expect(page.locator(".episode .badge")).to_have_text([re.compile("^teacher's signal")])
    expect(page.locator(".reply.trained .discouraged")).to_have_text("N")

    page.goto("about:blank")  # a report is written to the same address
    visit(page, show(alone), view="episodes", tokens="teacher")
    expect(page.locator(".episode .badge")).to_have_text(["advantage 0"] * 2)
    expect(page.locator(".reply:not(.trained) .token:not(.encouraged, .discouraged)")).to_have_count(2)
    expect(page.get_by_label("Tokens").locator("option:checked")).to_have_text("By surprise")


def test_a_match_below_the_window_is_scrolled_to(page, show, tmp_path):
    group = saying(*(f"Message {number}" for number in range(40)), "The needle", "The end")
    visit(page, show(run_of(tmp_path, group)), view="episodes", text="needle")
    expect(page.locator(".message mark")).to_be_in_viewport()
    expect(page.get_by_label("Text", exact=True)).to_be_in_viewport()


@pytest.mark.parametrize("metric", ["teacher_kl", "value_loss"])
def test_what_the_update_adds_reaches_an_episode_that_is_already_open(page, tmp_path, metric):
    folder = RunFolder(run_of(tmp_path, group := saying("Which?", advantage=1.0)))
    with served(folder.path) as url:
        visit(page, url, view="episodes")
        expect(page.locator(".call > summary")).to_contain_text("trained +1")
        group[0].calls[0].advantage = 0.25
        folder.episodes.put(1, "train", "rl", group)
        folder.metrics.append({"step": 1, metric: 0.5})
        expect(page.locator(".call > summary")).to_contain_text("trained +0.25")


def test_a_group_that_a_resume_set_aside_opens_when_it_is_back(page, tmp_path):
    folder = new_run(tmp_path)
    with served(tmp_path) as url:
        visit(page, url, view="episodes", group="1/train-1")
        expect(page.locator(".opened")).to_contain_text("That group is not here")
        folder.episodes.put(1, "train", "rl", make_group("train-1", "Again", [1]))
        expect(page.locator(".task h2")).to_have_text("Again")


def test_a_comparison_that_failed_to_load_shows_nothing_of_the_one_before(page, tmp_path):
    with served(validated(tmp_path, {10: [[0]], 20: [[1]], 30: [[0]]})) as url:
        visit(page, url, view="changes")
        expect(page.locator(".episode h3")).to_have_text(["Step 10", "Step 30"])
        page.route("**/api/groups?*", lambda route: route.abort())
        page.get_by_label("After").select_option("20")
        expect(page.locator(".list")).to_contain_text("Could not load this")
        expect(page.locator(".tally")).to_be_empty()
        expect(page.locator(".opened")).to_be_empty()
        page.unroute_all()
        expect(page.locator(".episode h3")).to_have_text(["Step 10", "Step 20"])


def test_a_request_that_is_never_answered_is_made_again(page, tmp_path):
    page.add_init_script("const { timeout } = AbortSignal; AbortSignal.timeout = (ms) => timeout(ms / 15);")
    page.route("**/api/episode?*", lambda route: None, times=1)
    with served(run_of(tmp_path, saying("Which?"))) as url:
        visit(page, url, view="episodes")
        expect(page.locator(".episode")).to_have_count(1)


def test_a_reply_or_an_error_that_starts_like_an_image_is_text(page, show, tmp_path):
    echo = as_url(IMAGE_FILES[0])[:41]
    group = saying("Repeat the URL", reply=echo)
    group[0].error = echo
    visit(page, show(run_of(tmp_path, group)), view="episodes", tokens="off")
    expect(page.locator(":is(.error, .reply) .text")).to_have_text([echo, echo])
