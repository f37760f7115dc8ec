"""`dashboard.py URL TEXT` uses the dashboard as a person would, on the run that web.rs has started.

TEXT is the app's name, an event's text, and the body and last words of the task that has failed.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, expect, sync_playwright

URL, TEXT = sys.argv[1:]
ORIGIN = URL.partition("/?")[0]
PAGES_WITH_TEXT = [
    "",
    "apps/1",
    "apps/1/tasks",
    "apps/1/vtasks",
    "apps/1/events",
    "apps/1/report",
    "vtasks/2",
    "events",
]
OTHER_PAGES = ["apps/1/timeline", "apps/1/slots", "hosts"]


def scalebox(*arguments: str) -> Any:
    return json.loads(subprocess.check_output(["scalebox", *arguments, "--json"]))


def press(page: Page, name: str) -> None:
    page.get_by_role("button", name=name, exact=True).first.click()


def find_out_why_a_task_failed(page: Page) -> None:
    page.goto(URL)
    expect(page).not_to_have_url(re.compile("token"))
    page.get_by_role("link", name="<img").click()
    expect(page.locator(".node")).to_have_count(2)
    expect(page.locator(".edge")).to_have_count(1)
    expect(page.locator("main")).to_contain_text("every slot that could take them is busy")
    page.get_by_role("row").filter(has_text=f"cannot read {TEXT}").get_by_role("link").click()
    expect(page.locator("pre")).to_contain_text([TEXT, f"cannot read {TEXT}", f"said {TEXT}"])
    expect(page.get_by_role("heading", name="Attempt 1")).to_contain_text("exit 7")


def see_every_page_in_a_narrow_window(page: Page) -> None:
    page.set_viewport_size({"width": 380, "height": 700})
    for path in PAGES_WITH_TEXT + OTHER_PAGES:
        page.evaluate("path => { location.hash = path; document.querySelector('main').replaceChildren() }", f"/{path}")
        expect(page.locator(".card").first).to_be_visible()
        if path in PAGES_WITH_TEXT:
            expect(page.locator(".card").filter(has_text=TEXT[:50]).first).to_be_attached()
        expect(page.locator("img")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"/{path} is too wide"
    page.set_viewport_size({"width": 1200, "height": 800})


def follow_a_task_by_keyboard(page: Page) -> None:
    page.goto(f"{ORIGIN}/#/apps/1")
    expect(page.locator(".node")).to_have_count(2)
    page.keyboard.press("]")
    expect(page.locator(".lane")).to_have_count(2)
    page.keyboard.press("]")
    page.get_by_label("status").select_option("running")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.locator("h1").click()
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.locator("pre.live")).to_have_text("said slow\n")
    Path("more").touch()
    expect(page.locator("pre.live")).to_have_text("said slow\nsaid more\n")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.keyboard.press("t")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def find_a_task_and_what_it_ran(page: Page) -> None:
    page.goto(f"{ORIGIN}/#/apps/1/tasks?status=failed")
    for pattern, first_row in [("no such body", "No task matches"), ("*", "failed")]:
        page.get_by_placeholder("Body").fill(pattern)
        page.keyboard.press("Enter")
        expect(page.locator(".card").last).to_contain_text(first_row)
        expect(page.locator("tbody tr a")).to_have_count(int(pattern == "*"))
    page.locator("tbody tr a").click()
    expect(page.locator(".card").filter(has_text="Where it ran").first).to_contain_text(f"directory: {Path.cwd()}")


def download_the_report(page: Page) -> None:
    page.goto(f"{ORIGIN}/#/apps/1/report")
    with page.expect_download() as download:
        press(page, "Report (HTML)")
    download.value.save_as("report.html")
    saved = page.context.new_page()
    saved.goto(Path("report.html").resolve().as_uri())
    expect(saved.locator("h1")).to_contain_text(TEXT)
    expect(saved.locator(".card").first).to_have_css("border-radius", "10px")
    expect(saved.locator("img")).to_have_count(0)
    saved.close()


def steer(page: Page) -> None:
    page.goto(f"{ORIGIN}/#/hosts")
    for button, is_drained in [("Drain", True), ("Undrain", False)]:
        press(page, button)
        expect(page.get_by_text("drained", exact=True)).to_have_count(int(is_drained))
        assert scalebox("host", "show", "h0")["drained"] == is_drained
    page.goto(f"{ORIGIN}/#/apps/1")
    for button, status in [("Pause", "PAUSED"), ("Resume", "RUNNING")]:
        press(page, button)
        expect(page.get_by_text(status, exact=True)).to_be_visible()
        assert scalebox("app", "show", "1")["status"] == status
    page.goto(f"{ORIGIN}/#/apps/1/tasks?status=running")
    press(page, "Cancel these")
    page.locator("dialog").get_by_role("button", name="Cancel these").click()
    Path("mended").touch()
    page.goto(f"{ORIGIN}/#/apps/1")
    press(page, "Retry failed")
    expect(page.locator(".node").last).to_contain_text("3 of 4 done")
    assert scalebox("app", "show", "1")["tasks"]["cancelled"] == 1


def fail_to_act_from_another_site(page: Page) -> None:
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        other = page.context.new_page()
        other.goto(f"http://127.0.0.1:{site.server_port}/")
        attempt = (
            "([url, options]) => fetch(url, {credentials: 'include', ...options}).then(r => r.type, () => 'refused')"
        )
        assert other.evaluate(attempt, [f"{ORIGIN}/api/v1/apps", {}]) == "refused"
        other.evaluate(attempt, [f"{ORIGIN}/api/v1/apps/1/cancel", {"method": "POST", "mode": "no-cors"}])
        site.shutdown()
    assert scalebox("app", "show", "1")["status"] == "RUNNING"


def sign_in_to_look_only(browser: Browser) -> None:
    page = browser.new_page()
    page.goto(f"{ORIGIN}/#/apps/1")
    page.get_by_label("Token").fill("a guess")
    press(page, "Sign in")
    expect(page.locator("main")).to_contain_text("not one of this server's")
    page.get_by_label("Token").fill(scalebox("dashboard", "--read-only")["token"])
    press(page, "Sign in")
    expect(page.locator(".node")).to_have_count(2)
    page.reload()
    expect(page.locator(".node")).to_have_count(2)
    expect(page.locator("main button")).to_have_count(0)
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("localStorage.length") == 0


def see_a_long_pipeline_whole(page: Page) -> None:
    stages = {f"stage-{number}": {"sink_modules": [f"stage-{number + 1}"]} for number in range(1, 14)}
    last = {"run": r"printf '\033[31mred\033[0m 1%%\r\033[1m100%%\033[0m\n'"}
    Path("long.yaml").write_text(json.dumps({"modules": stages | {"stage-14": last}}))
    subprocess.run(["scalebox", "run", "--wait", "long.yaml", "x"], check=True)
    page.goto(f"{ORIGIN}/#/apps/2")
    expect(page.locator(".node")).to_have_count(14)
    expect(page.locator(".edge")).to_have_count(13)
    assert page.locator(".scroll").first.evaluate("graph => graph.scrollWidth <= graph.clientWidth")
    expect(page.get_by_role("button", name="Pause")).to_be_visible()
    page.locator(".node").last.click()
    page.locator("tbody a").click()
    expect(page.locator("pre").last).to_have_text("100%")


def learn_why_no_nodes_come(page: Page) -> None:
    Path("cluster.yaml").write_text("clusters: {batch: {backend: {type: slurm, max_nodes: 1}}}")
    subprocess.run(["scalebox", "cluster", "create", "cluster.yaml"], check=True)
    subprocess.run(["scalebox", "cluster", "allocate", "batch"], check=False)
    page.goto(f"{ORIGIN}/#/hosts")
    expect(page.locator(".notices")).to_contain_text("the queue is closed")


def be_told_while_the_server_is_silent(page: Page) -> None:
    server = scalebox("status")["server"]["pid"]
    os.kill(server, signal.SIGSTOP)
    try:
        expect(page.locator("#absence")).to_contain_text("No answer from the server")
        expect(page.locator("#state")).to_be_empty()
    finally:
        os.kill(server, signal.SIGCONT)
    expect(page.locator("#absence")).to_be_empty()
    expect(page.locator("#state")).to_have_text("live")


def main() -> None:
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or sys.exit("chromium is not installed")
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_context().new_page()
        faults: list[str] = []
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda sent: None if ORIGIN in sent.url else faults.append(sent.url))
        find_out_why_a_task_failed(page)
        see_every_page_in_a_narrow_window(page)
        follow_a_task_by_keyboard(page)
        find_a_task_and_what_it_ran(page)
        download_the_report(page)
        steer(page)
        see_a_long_pipeline_whole(page)
        learn_why_no_nodes_come(page)
        assert not faults, faults
        fail_to_act_from_another_site(page)
        sign_in_to_look_only(browser)
        page.bring_to_front()
        be_told_while_the_server_is_silent(page)


if __name__ == "__main__":
    main()
