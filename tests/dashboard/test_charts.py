"""Charts in Chromium, on the server and in a report."""

import random
import re

import pytest
from playwright.sync_api import expect
from support.dashboards import chart, make_group, visit, write_curve

from etude.store.run_folder import RunFolder

SPIKE_STEP, SPIKE = 1234, 0.987654321012


def noisy(steps):
    draw = random.Random(0)
    return [SPIKE if step == SPIKE_STEP else step / 5000 + draw.random() / 10 for step in range(1, steps + 1)]


def vertices(path):
    return [tuple(map(float, pair.split())) for pair in path.get_attribute("d")[1:].split("L")]


def on_screen(reward, point):
    box = reward.locator(".plot").bounding_box()
    return box["x"] + point[0], box["y"] + point[1]


def test_a_spike_in_2000_steps_is_drawn_pointed_at_tapped_and_zoomed_to(page, show, tmp_path):
    visit(page, show(write_curve(tmp_path / "run", noisy(2000))))
    reward = chart(page, "Training reward")
    x, y = on_screen(reward, min(vertices(reward.locator(".raw")), key=lambda point: point[1]))
    exact = f"Step 1,234run{SPIKE}"
    page.mouse.move(x + 3, y + 4)
    expect(reward.locator(".tip")).to_have_text(exact)

    page.mouse.move(x - 20, y)
    page.mouse.down()
    page.mouse.move(x + 20, y, steps=3)
    page.mouse.up()
    expect(page.locator(".axis").first).to_contain_text(re.compile(r"Steps 1,(19|20)\d to 1,2[67]\d"))
    page.reload()
    expect(reward.locator("text.step").first).to_have_text(re.compile(r"1,2[01]\d"))
    page.get_by_role("button", name="Show all steps").click()
    expect(reward.locator("text.step").last).to_have_text("2,000")

    page.touchscreen.tap(x - 3, y)
    expect(reward.locator(".tip")).to_have_text(f"{exact}Open its episodes")
    assert "view=" not in page.url
    page.get_by_role("link", name="Open its episodes").tap()
    expect(page.get_by_label("Step", exact=True)).to_have_value(str(SPIKE_STEP))


def test_the_keyboard_zooms_around_a_step_and_the_axis_fits_what_is_left(page, show, tmp_path):
    visit(page, show(write_curve(tmp_path / "run", noisy(2000))))
    reward = chart(page, "Training reward")
    expect(reward.locator(".level").last).to_have_text("1")
    for key, last_step in [("Home", "2,000"), ("+", "1,000"), ("+", "500")]:
        reward.locator(".plot").press(key)
        expect(reward.locator("text.step").last).to_have_text(last_step)
    expect(reward.locator(".level").last).to_have_text("0.2")
    reward.locator(".plot").press("Escape")
    expect(reward.locator("text.step").last).to_have_text("2,000")


def test_a_short_run_lies_on_a_long_one_that_starts_alike(page, show, tmp_path):
    visit(page, show(*(write_curve(tmp_path / str(steps), noisy(steps)) for steps in (200, 2000))))
    lines = chart(page, "Training reward").locator(".line")
    expect(lines).to_have_count(2)
    short, long = (vertices(lines.nth(index)) for index in (0, 1))
    assert len(short) > 100
    assert short[:-2] == long[: len(short) - 2]  # the last column of pixels has more of the long one
    expect(page.locator(".axis").first).to_contain_text("means of the last 67 steps")


def test_a_click_opens_the_run_whose_line_is_nearest(page, show, tmp_path):
    rewards = {"a": [0.1, 0.1], "b": [0.9, 0.9], "c": [0.5, 0.5, 0.5]}
    for name, curve in rewards.items():
        folder = RunFolder(write_curve(tmp_path / name, curve))
        folder.episodes.put(len(curve), "train", "rl", make_group("train-1", f"Task of {name}", [1]))
    url = show(*(tmp_path / name for name in rewards))
    for index, name in [(2, "c"), (1, "b")]:
        visit(page, url)
        reward = chart(page, "Training reward")
        page.mouse.click(*on_screen(reward, vertices(reward.locator(".line").nth(index))[-1]))
        expect(page.locator(".task h2")).to_have_text(f"Task of {name}")


@pytest.mark.parametrize(
    ("rewards", "texts"), [([12345, 12301], ["12,345", "12,301"]), ([0.9994, 0.999], ["0.9994", "0.999"])]
)
def test_close_rewards_read_differently(page, show, tmp_path, rewards, texts):
    paths = [write_curve(tmp_path / str(index), [reward]) for index, reward in enumerate(rewards)]
    RunFolder(paths[0]).episodes.put(1, "train", "rl", make_group("train-1", "Which?", rewards))
    visit(page, url := show(*paths))
    expect(page.locator(".summary dl > :first-child dd:not(.detail)")).to_have_text(texts)
    expect(page.locator(".level").nth(2)).to_be_visible()
    labels = page.locator(".level").all_text_contents()
    assert len(set(labels)) == len(labels)
    visit(page, url, view="episodes")
    expect(page.locator(".episode .reward")).to_have_text([f"reward{text}" for text in texts])
    expect(page.locator(".episode .reward").last).to_have_attribute("title", str(rewards[1]))


def test_ten_long_names_in_a_narrow_window(page, show, tmp_path):
    def clipped(selector):
        is_cut = "nodes => nodes.filter(n => n.scrollWidth > n.clientWidth + 1).length"
        return page.locator(selector).evaluate_all(is_cut)

    names = [f"qwen3-1.7b-spider-grpo-lr1e-6-group8-temperature1.3-with-linking-seed{n}" for n in range(10)]
    paths = [write_curve(tmp_path / name, [n / 10, n / 9]) for n, name in enumerate(names)]
    RunFolder(paths[0]).episodes.put(1, "train", "rl", make_group("train-1", "Which?", [0, 1, 1, 0]))
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, url := show(*paths))
    expect(page.locator(".summary h2")).to_have_text(names)
    expect(page.locator(".line")).to_have_count(10)
    colours = page.locator(".line").evaluate_all("lines => lines.map(line => getComputedStyle(line).stroke)")
    assert len(set(colours)) == 10
    chart(page, "Training reward").locator(".plot").press("End")
    expect(page.locator(".tip span")).to_have_text(names)
    assert clipped("html, .summary h2, .summary h2 span, .run, .tip span") == 0
    for view, selector, least in [("settings", "td", 120), ("episodes", ".episode", 240)]:
        visit(page, url, view=view)
        assert page.locator(selector).first.bounding_box()["width"] >= least
        assert clipped("html") == 0
