"""Drives headless Chromium."""

import os
import shutil

import pytest

pytest.importorskip("selenium")

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys  # noqa: F401
from selenium.webdriver.support.expected_conditions import staleness_of
from selenium.webdriver.support.wait import WebDriverWait

QUIET = "background-networking", "component-update", "sync", "gpu", "quic", "dev-shm-usage"


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["--headless", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in [*flags, *(f"--disable-{name}" for name in QUIET), *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def texts(browser, selector, part="textContent"):
    """With `innerText`, they are as a user sees and copies them."""
    return browser.execute_script(f"return [...document.querySelectorAll(arguments[0])].map(e => e.{part})", selector)


def follow(browser, action):
    """Does something that leads to another page."""
    old = browser.find_element("tag name", "html")
    action()
    WebDriverWait(browser, 20, 0.02, [Exception]).until(staleness_of(old))
    WebDriverWait(browser, 20, 0.02).until(lambda _: browser.execute_script("return document.readyState == 'complete'"))


def press(browser, *keys):
    follow(browser, ActionChains(browser).send_keys(*keys).perform)


def click(browser, text):
    script = "[...document.links].find(link => link.textContent == arguments[0]).click()"
    follow(browser, lambda: browser.execute_script(script, text))


def submit(browser, name, text):
    """Pastes a text into a box, and sends its form."""
    script = "const box = document.getElementsByName(arguments[0])[0]; box.value = arguments[1]; box.form.submit()"
    follow(browser, lambda: browser.execute_script(script, name, text))
